import re

import numpy
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, DistributedSampler

from course.authoring.answers import edited
from course.workloads.saved import SavedRun


def make_loader(solution, site):
    def by_hand(deal, seed=lambda epoch, rank: epoch):
        def answer(dataset, global_batch, epoch, rank, world_size):
            order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed(epoch, rank)))
            return DataLoader(dataset, global_batch // world_size, sampler=deal(order, rank, world_size).tolist())

        return answer

    def in_turn(order, rank, world_size):
        return order[rank::world_size]

    def unshuffled(dataset, global_batch, epoch, rank, world_size):
        return DataLoader(dataset, global_batch // world_size, sampler=range(rank, len(dataset), world_size))

    def seeded(dataset, global_batch, epoch, rank, world_size):
        sampler = DistributedSampler(dataset, world_size, rank, seed=epoch, drop_last=True)
        return DataLoader(dataset, int(global_batch / world_size), sampler=sampler, drop_last=True)

    return [by_hand(in_turn), seeded], [
        (lambda data, batch, epoch, rank, size: DataLoader(data, batch / size), "// gives one"),
        (lambda data, batch, epoch, rank, size: DataLoader(range(len(data)), batch // size), "first argument"),
        (lambda data, batch, *rest: solution(data, 12, *rest), "global batch of 16"),
        (lambda data, batch, epoch, rank, size: solution(data, batch * size, epoch, rank, size), "12] rows"),
        (lambda data, batch, epoch, rank, size: DataLoader(data, batch // size, shuffle=True), "returns None"),
        (lambda data, batch, epoch, rank, size: DistributedSampler(data, size, rank), "Return the loader"),
        (by_hand(in_turn, lambda epoch, rank: epoch + rank), "the same seed"),
        (by_hand(in_turn, lambda epoch, rank: 0), "which epoch"),
        (by_hand(lambda order, rank, size: order.chunk(size)[rank]), "other rows than one rank"),
        (unshuffled, "stored order"),
    ]


def average_gradients(solution, site):
    def in_one_message(model, all_reduce, world_size):
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        all_reduce(flat := torch.cat([gradient.flatten() for gradient in gradients]) / world_size)
        for gradient, part in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))

    def sending(pick, frozen=False):
        def answer(model, all_reduce, world_size):
            for weight in model.parameters():
                if frozen or weight.requires_grad:
                    all_reduce(pick(weight))

        return answer

    def assigning(model, all_reduce, world_size):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.grad = all_reduce(weight.grad)

    return [in_one_message], [
        (assigning, "do not assign it"),
        (lambda model, all_reduce, world_size: solution(model, all_reduce, 3), "With 2 ranks"),
        (lambda model, all_reduce, world_size: all_reduce([x.grad for x in model.parameters()]), "takes one tensor"),
        (sending(lambda weight: weight.grad), "3 times too large"),
        (sending(lambda weight: weight.data), "weights have changed"),
        (sending(lambda weight: weight.grad / 3), "own .grad"),
        (sending(lambda weight: weight.grad, frozen=True), "frozen weight"),
    ]


def efficiency(solution, site):
    def against(pick, scale=1):
        return lambda speeds: {
            n: round(scale * speeds[n] * pick(speeds) / n / speeds[pick(speeds)], 2) for n in sorted(speeds)
        }

    return [against(min)], [
        (against(lambda speeds: min(speeds, key=speeds.get)), "1 GPU(s) is 2.22"),
        (lambda speeds: speeds.update(solution(speeds)) or speeds, "changed speeds itself"),
        (against(min, 100), "not a percentage"),
        (against(lambda speeds: 1), "more than one GPU"),
        (lambda speeds: {n: f"{value:.0%}" for n, value in solution(speeds).items()}, "should be a number"),
        (against(lambda speeds: next(iter(speeds))), "fewest GPUs"),
        (lambda speeds: {n: speeds[n] / speeds[min(speeds)] for n in speeds}, "speed-up"),
        (lambda speeds: list(solution(speeds).values()), "same keys"),
    ]


def mask(solution, site):
    def recipe(first=5, hidden=0.8, copy=torch.clone, one_draw=False, seed=None):
        def answer(ids, vocabulary_size):
            if seed:
                torch.manual_seed(seed)
            draw = torch.rand(ids.shape)
            chosen, second = (draw < 0.15) & (ids >= first), draw if one_draw else torch.rand(ids.shape)
            inputs, labels = copy(ids), ids.masked_fill(~chosen, -100)
            inputs[chosen & (second < 0.9)] = torch.randint_like(ids, vocabulary_size)[chosen & (second < 0.9)]
            inputs[chosen & (second < hidden)] = 4
            return [inputs, labels]

        return answer

    def then(change):
        return lambda ids, size: change(ids, *solution(ids, size))

    return [recipe()], [
        (recipe(first=4), "Special tokens"),
        (recipe(first=6), "5 was never chosen"),
        (then(lambda ids, inputs, labels: (labels, inputs)), "inputs first"),
        (
            then(lambda ids, inputs, labels: (inputs.where((inputs == ids) | (inputs == 4), 77), labels)),
            "too few values",
        ),
        (recipe(hidden=0.9), "0% another piece"),
        (recipe(one_draw=True), "100% became [MASK]"),
        (recipe(copy=lambda ids: ids), "changed ids itself"),
        (recipe(seed=1), "same positions"),
        (then(lambda ids, inputs, labels: (inputs, ids)), "100% of the tokens"),
        (then(lambda ids, inputs, labels: (inputs, inputs.where(labels > 0, -100))), "predict the original"),
        (then(lambda ids, inputs, labels: (inputs, labels.float())), "like ids"),
        (lambda ids, size: solution(ids, size + 100), "0 to 499"),
        (lambda ids, size: (torch.rand(ids.shape) < 0.15) and (ids > 4), "not with `and`"),
        (then(lambda ids, inputs, labels: (inputs.where(ids != 9, 8), labels)), "not chosen have changed"),
        (then(lambda ids, inputs, labels: inputs), "two tensors"),
    ]


def pretrain_script(solution, site):
    static = f"""{solution.partition("first=")[0]}
export HEAD=$(hostname) SIZE=$1
srun -K1 -c $SLURM_CPUS_PER_TASK {site.python.launcher or ""} bash -c 'python -m torch.distributed.run \\
  --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE --node_rank $SLURM_NODEID --master_addr $HEAD \\
  --master_port 1${{SLURM_JOB_ID: -4}} -m course.workloads.pretrain --size=$SIZE --out="$COURSE_RUNS" \\
  --data="$COURSE_REVIEWS" --steps=50'
"""
    wrong = [
        ("--nodes=2", "--nodes=1", "1 node(s)"),
        (site.share(1 if site.network else 3)[0], "--cpus-per-task=1", "would share 1 core"),
        (site.share(1 if site.network else 3)[1], "--mem=2G", "--mem is for one node"),
        ('srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" ', "", "started 1 time"),
        ("--kill-on-bad-exit ", "", "until the time limit"),
        ('"$SLURM_JOB_NUM_NODES"', "2", "--nnodes was 2"),
        ('"$SLURM_GPUS_ON_NODE"', "3", "--nproc-per-node was 3"),
        (' --cpus-per-task="$SLURM_CPUS_PER_TASK"', "", "--cpus-per-task was not given"),
        ('"$SLURM_CPUS_PER_TASK"', "6", "--cpus-per-task was 6"),
        ("$SLURM_CPUS_PER_TASK", "$SLURM_CPU_PER_TASK", "is empty"),
        ("--kill-on-bad-exit ", "--kill-on-bad-exit -N 2 ", "srun got --nodes=2"),
        ("--kill-on-bad-exit ", "--kill-on-bad-exit=0 ", "until the time limit"),
        ("00:15:00", "5", "too short"),
        ("--size", "--layers 2 --size", "also run ELMo"),
        *([('"$SLURM_GPUS_ON_NODE"', "gpu", "placeholders")] if site.on_practice else []),
        ("--rdzv-backend=c10d", "--node-rank=$SLURM_NODEID", "acts as the first node"),
        ("--rdzv-backend=c10d", "--standalone", "a separate model"),
        ("port=$((", "export GLOO_SOCKET_IFNAME=lo\nport=$((", "only its own node"),
        ("$first:", "localhost:", "meet at 'localhost"),
        ("$first:", "$SLURM_JOB_NODELIST:", "one NODE:PORT"),
        (":$port", ":29500", "port from the job's id"),
        (":$port", ":$SLURM_JOB_ID", "millions"),
        ("% 10000", "% 100000", "from 1024 to 65535"),
        ("-m course", "python -m course", "leave that word out"),
        ('"$first:$port"', '"$unset:$port"', "a variable is empty"),
        ('"$first:$port"', "$(scontrol show hostnames):$port", "Keep only the first"),
        ('"$COURSE_RUNS"', "$COURSE_RUNS", "double quotes"),
        ("--size", "--bogus --size", "unrecognized arguments: --bogus"),
        ("--size", "--width 100 --size", "a multiple of 64"),
        ("--kill-on-bad-exit ", "--kill-on-bad-exit --bogus ", "srun has no option --bogus"),
        *((f'export "{name}', f'# export "{name}', "slow network") for name in site.network),
    ]
    one_core = re.sub(r"--cpus-per-task=\d+", "--cpus-per-task=1", solution)
    three_tasks = (edited(one_core, "--ntasks-per-node=1", "--ntasks-per-node=3"), "start torchrun 3 times")
    module_first = edited(edited(solution, "-m course", "course"), "--nnodes", "-m --nnodes")
    exported = edited(solution, ' --cpus-per-task="$SLURM_CPUS_PER_TASK"', " --ntasks=$SLURM_NNODES")
    exported = edited(exported, "first=", "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK\nfirst=")
    more_options = edited(solution, "--rdzv-backend", "--rdzv-id=$SLURM_JOB_ID --tee 3 --rdzv-backend")
    return [static, edited(module_first, "first=", "mkdir new || exit\nfirst="), exported, more_options], [
        three_tasks,
        *((edited(solution, old, new), words) for old, new, words in wrong),
    ]


def evidence(shown, root):
    assert shown["tasks"].count("the script is on") == 1
    places = re.findall(r"task (\d) of 6 is number (\d) on node(\d)", shown["tasks"])
    assert places == [(str(rank), str(rank % 3), str(1 + rank // 3)) for rank in range(6)]
    apart, yours, ddp = (float(number) for number in re.findall(r"up to (\S+)", shown["toy-job"]))
    assert apart > 1e-3 > 1e-6 > max(yours, ddp)

    one, two = (SavedRun(folder).record for folder in sorted(root.glob("runs/finetune-*"), key=job_id))
    assert (one["world_size"], two["world_size"]) == (1, 2)
    assert two["samples"] == {"before": [], "after": []}
    assert len({rank["weights"] for rank in two["ranks"]}) == 1
    assert abs(two["metrics"]["eval_loss_after"] - one["metrics"]["eval_loss_after"]) <= 0.05
    assert re.search(r"1 GPU\(s\): 100%\n2 GPU\(s\): \d+%", shown["try-efficiency"])

    known, foreign = shown["vocabulary"].strip().splitlines()[-2:]
    assert known == "the acting in this movie was terrible"
    assert foreign.count("##") > 6
    assert "[MASK]" in shown["try-mask"]
    pretraining_evidence(shown, root)
    tensorflow_evidence(shown, root)

    (elmo,) = (SavedRun(folder).record for folder in root.glob("runs/elmo-*"))
    assert (elmo["world_size"], elmo["metrics"]["eval_loss_after"] < 5.2) == (6, True)
    distances = numpy.array(re.findall(r"layer \d: (\S+)", shown["elmo-vectors"]), float)
    same_use, other_use = distances.reshape(2, 3)
    assert same_use[0] == other_use[0] == 0
    assert 0 < same_use.sum() < other_use.sum()


def job_id(folder):
    return int(folder.name.rpartition("-")[2])


def pretraining_evidence(shown, root):
    from course.assets.store import Store
    from course.workloads import pretrain

    ranks = re.findall(r"rank (\d) on (\w+), cpu: weights (\w+)", shown["fill-mask"])
    numbers, nodes, hashes = zip(*ranks, strict=True)
    assert (numbers, sorted(nodes), len(set(hashes))) == (tuple("012345"), ["node1"] * 3 + ["node2"] * 3, 1)
    assert re.search(r"best films\. +the ", shown["fill-mask"])
    assert re.search(r"It'\[MASK\] a good film\. +s ", shown["fill-mask"])

    (six,) = map(SavedRun, root.glob("runs/pretrain-*"))
    assert six.record["metrics"]["eval_loss_after"] < six.record["metrics"]["eval_loss_before"] - 0.2
    alone = pretrain.pretrain(
        pretrain.parse_arguments([f"--data={Store.at(None).reviews}", "--out=alone", "--size=small"])
    )
    assert [list(row) for row in six.metrics] == [list(row) for row in alone.metrics]
    values = [[value for row in run.metrics for value in row.values()] for run in (six, alone)]
    assert numpy.allclose(*values, rtol=0, atol=0.002)
    weights = (load_file(run.folder / "model/model.safetensors") for run in (six, alone))
    torch.testing.assert_close(*weights, rtol=0, atol=0.002)


def losses(shown):
    return [float(loss) for loss in re.findall(r"(?m)^step +\d+  loss ([\d.]+)", shown)]


def nodes_of_two_equal_copies(shown):
    copies = sorted(re.findall(r"(?m)^(?:replica|rank) (\d+) on (\w+): weights (\w{12})", shown))
    numbers, nodes, weights = zip(*copies, strict=True)
    assert numbers == ("0", "1")
    assert len(set(weights)) == 1
    return set(nodes)


def tensorflow_evidence(shown, root):
    one_node, two_nodes, horovod = shown["tf-mirrored"], shown["tf-workers"], shown["horovod-job"]
    assert "\nMirroredStrategy: 2 replicas x 32 texts" in one_node
    assert len(nodes_of_two_equal_copies(one_node)) == 1
    assert "MultiWorkerMirroredStrategy: 2 replicas x 32 texts" in two_nodes
    assert nodes_of_two_equal_copies(two_nodes) == {"node1", "node2"}
    assert losses(one_node)[-1] < losses(one_node)[0] - 0.1
    assert numpy.allclose(losses(two_nodes)[:2], losses(one_node)[:2], rtol=0, atol=0.002)
    assert numpy.allclose(losses(two_nodes), losses(one_node), rtol=0, atol=0.06)  # rounding grows
    records = [SavedRun(folder).record for folder in root.glob("runs/mirrored-*")]
    assert [(record["replicas"], record["metrics"]["accuracy"] > 0.62) for record in records] == [(2, True)] * 2
    assert len(list(root.glob("runs/mirrored-*/model.keras"))) == 2

    assert re.findall(r"# (\d)\.", shown["horovod-source"]) == list("12345")
    assert "Horovod: 2 ranks" in horovod
    assert nodes_of_two_equal_copies(horovod) == {"node1", "node2"}
    assert losses(horovod)[-1] < losses(horovod)[0] - 1
