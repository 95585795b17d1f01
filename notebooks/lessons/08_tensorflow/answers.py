import re

from course.authoring.answers import choice_cases, edited, gpu_header
from course.workloads.saved import SavedRun


def make_vectorizer(solution, site):
    from keras.layers import TextVectorization

    def maker(adapt=True, extra=0, fixed=True):
        def make(texts, words, length):
            layer = TextVectorization(words + extra, output_sequence_length=length if fixed else None)
            if adapt:
                layer.adapt(sorted(texts), batch_size=1)
            return layer

        return make

    return [maker()], [
        (maker(adapt=False), "no words yet"),
        (maker(extra=2), "should have 6 entries"),
        (maker(fixed=False), "should give 5 ids"),
    ]


def make_batches(solution, site):
    from tensorflow import data

    def maker(arrange, always=False, last=lambda batches: batches.prefetch(data.AUTOTUNE)):
        def make(texts, labels, vectorizer, training):
            pairs = data.Dataset.from_tensor_slices((vectorizer(texts), labels))
            return last(arrange(pairs) if training or always else pairs.batch(64))

        return make

    def shuffled(pairs):
        return pairs.shuffle(pairs.cardinality()).batch(64)

    right = [
        maker(lambda pairs: pairs.cache().shuffle(25_000).batch(64)),
        maker(shuffled, last=lambda batches: batches.prefetch(1).with_options(data.Options())),
    ]
    return right, [
        (maker(shuffled, last=lambda batches: batches), "does not end with prefetch"),
        (maker(lambda pairs: pairs.shuffle(10**5).batch(64, drop_remainder=True)), "smaller last batch"),
        (maker(lambda pairs: pairs.batch(64)), "still in their order"),
        (maker(lambda pairs: pairs.shuffle(10_000).batch(64)), "buffer"),
        (maker(lambda pairs: pairs.batch(64).shuffle(10**5, seed=1)), "Whole batches"),
        (maker(lambda pairs: pairs.shuffle(10**5).batch(64).cache()), "new order"),
        (maker(lambda pairs: pairs.shuffle(10**5).batch(64).repeat()), "each of them once"),
        (maker(lambda pairs: pairs.shuffle(10**5).batch(64), always=True), "order changed"),
        (lambda texts, labels, *_: data.Dataset.from_tensor_slices((texts, labels)).batch(64), "still hold text"),
    ]


def compile_network(solution, site):
    import keras

    def maker(from_logits=True, metric=None, scale=1, first=(), optimizer=keras.optimizers.Adam):
        def make(network, rate):
            metrics = [
                *first,
                metric or keras.metrics.BinaryAccuracy("right", threshold=0),
                keras.metrics.AUC(from_logits=True),
            ]
            loss = keras.losses.BinaryCrossentropy(from_logits=from_logits)
            network.compile(optimizer(learning_rate=scale * rate), loss, metrics=metrics)
            return network

        return make

    return [maker(), maker(first=[keras.metrics.Recall(thresholds=0)])], [
        (maker(metric="accuracy"), "`threshold` for logits"),
        (maker(first=["accuracy"]), "Remove that metric"),
        (maker(optimizer=keras.optimizers.AdamW), "is AdamW"),
        (maker(from_logits=False), "gets logits"),
        (maker(scale=0.1), "learning rate is 0.003"),
    ]


def make_network(solution, site):
    from keras import Input, Model, layers

    def maker(pool=None, both_ways=layers.Bidirectional, activation=None, sequences=True, inner="relu", padding="same"):
        def make(words, length):
            x = layers.Embedding(words + 1, 32)(ids := Input((length,), dtype="int32"))
            x = layers.Activation(inner)(layers.Conv1D(32, 3, padding=padding)(x))
            x = (pool or layers.MaxPool1D(10))(x)
            x = both_ways(layers.LSTM(32, return_sequences=sequences))(x)
            return Model(ids, layers.Dense(1, activation)(layers.GlobalMaxPool1D()(x)))

        return make

    return [maker()], [
        (maker(inner="linear"), "should be 'relu'"),
        (maker(padding="valid"), "`padding` is 'valid'"),
        (maker(pool=layers.MaxPool1D(2)), "`pool_size` is 2"),
        (maker(pool=layers.AveragePooling1D(10)), "has AveragePooling1D"),
        (maker(both_ways=lambda layer: layer), "both directions"),
        (maker(activation="sigmoid"), "not a logit"),
        (maker(sequences=False), "only its last step"),
    ]


def save_model(solution, site):
    from keras import Input, Sequential, layers

    def maker(words_of, length=7):
        def make(vectorizer, network, path):
            if words_of:
                words = words_of(vectorizer.get_vocabulary(include_special_tokens=False))
                vectorizer = layers.TextVectorization(vocabulary=words, output_sequence_length=length)
            Sequential([Input((1,), dtype="string"), vectorizer, network]).save(path)
            return path

        return make

    return [maker(list)], [
        (maker(list, length=None), "output_sequence_length"),
        (maker(None), "comes from adapt"),
        (lambda *args: [solution(*args)], "should return `path`"),
        (maker(lambda words: [word for word in words if "\x85" not in word]), "keep its id"),
        (lambda vectorizer, network, path: network.save(path) or path, "does not take text"),
    ]


def sentiment_script(solution, site):
    commands = """srun python3 -um course.workloads.sentiment --size=$1 --out="${COURSE_RUNS}/" --data="$COURSE_REVIEWS"
cat "$COURSE_RUNS"/*-$SLURM_JOBID/*.svg > "$SLURM_SUBMIT_DIR/curves-${SLURM_JOBID}.svg"
"""
    newest = '"$(ls -t "$COURSE_RUNS"/*/curves.svg | head -n 1)"'
    return [gpu_header(site, 20) + commands], [
        (edited(solution, 'sentiment-$SLURM_JOB_ID/curves.svg"', '"sentiment-*/curves.svg'), "runs of other jobs"),
        (edited(solution, '"$COURSE_RUNS/sentiment-$SLURM_JOB_ID/curves.svg"', newest), "runs of other jobs"),
        (edited(solution, "\ncp ", "\nmv "), "do not move it"),
        (gpu_header(site, 1) + commands, "under 5 minutes"),
        (edited(solution, "curves-$SLURM_JOB_ID", "curves-%j"), "only in directives"),
        (edited(solution, "curves-$SLURM_JOB_ID", "curves"), "copied as curves.svg"),
        (edited(solution, '"$COURSE_REVIEWS"', "$COURSE_REVIEWS"), "double quotes"),
        (edited(solution, '"$COURSE_RUNS"', "'$COURSE_RUNS'"), "not single quotes"),
        (edited(solution, "python -m", "python"), "started with -m"),
        (edited(solution, '"$1"', "small"), "first argument"),
        (edited(solution, ' --size "$1"', ""), "first argument"),
        (edited(solution, "--size", "--epochs 0 --size"), "--epochs: must be at least 1"),
    ]


def remedies(solution, site):
    return choice_cases(solution, [("A", "libraries", "libdevice"), ("D", "nothing", "only a warning")])


def evidence(shown, root):
    (folder,) = root.glob("runs/*")
    record = SavedRun(folder).record
    assert folder.name == f"sentiment-{record['job_id']}"
    assert record["host"] in ("node1", "node2")
    assert f"Job {record['job_id']} COMPLETED" in shown["submit"]
    assert (record["data"]["train"], record["data"]["held_out"]) == (4000, 1000)
    assert record["metrics"]["accuracy"] >= 0.8
    assert "accuracy: 50%" in shown["wrong-accuracy"]
    assert "could not be loaded" in shown["failed-load"]
    assert "in a logit: 0.0" in shown["reload"]
    assert "5 steps of" in shown["usual"]
    assert shown["race"].count("126 steps of") == 3
    slow_rate, few_words, tuned = map(float, re.findall(r"([\d.]+)% held-out", shown["race"]))
    assert slow_rate + 10 < few_words < tuned
    assert tuned >= 80
    assert [a == b for a, b in re.findall(r"(\S+) in the job, (\S+) here", shown["same"])] == [True, True]
