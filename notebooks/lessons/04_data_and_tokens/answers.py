import re
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from course.assets import standin
from course.authoring.answers import choice_cases, edited, short_header


def cache_settings(solution, site):
    other = 'export HF_HOME=$SCRATCH/h HF_HUB_CACHE=$SCRATCH/m TFDS_DATA_DIR="$SCRATCH" HF_HUB_OFFLINE=true'
    return [other, edited(solution, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")], [
        (f"SCRATCH=/scratch/me\n{solution}", "change SCRATCH"),
        (edited(solution, "unset ", "unset $"), "with no $"),
        (f"{solution}export HF_DATASETS_CACHE=~/data", "HF_DATASETS_CACHE"),
        (edited(solution, "unset HF_HUB_CACHE\n", ""), "overrides HF_HOME"),
        (edited(solution, "export TFDS", "TFDS"), "exported"),
        (solution.replace('"', "'"), "single ones"),
        (edited(solution, "$SCRATCH", "SCRATCH"), "including the $"),
        (edited(solution, "HF_HOME=", "HF_HOME = "), "no spaces around"),
        (edited(solution, "OFFLINE=1", "OFFLINE=0"), "still try to reach the hub"),
    ]


def staging(solution, site):
    trap = """trap 'rm -rf "${stage:?}"' EXIT\n"""
    by_hand = """d="$LOCAL/$SLURM_JOB_ID"; mkdir "$d"; tar xzf reviews.tar.gz -C "$d"; bash count.sh "$d/reviews"
    status=$?; rm -r "$d"\n"""
    return [by_hand + "exit $status"], [
        (by_hand, "COMPLETED"),
        (edited(solution, trap, 'trap "rm -rf $stage" EXIT\n'), "rm needs double quotes"),
        (edited(solution, '-C "$stage"', "-C $stage"), "$stage has a space"),
        (f"{solution}rm reviews.tar.gz", "The next job"),
        (f"{solution}tar -xf reviews.tar.gz", "left 'reviews'"),
        (edited(by_hand, "$SLURM_JOB_ID", "mine") + "exit $status", "same folder"),
        (edited(solution, trap, "") + 'rm -r "$stage"', "When count.sh failed"),
        (edited(solution, ' -p "$LOCAL"', ""), "not in $LOCAL"),
        (edited(solution, '"$LOCAL"', "$LOCAL"), "$LOCAL has a space"),
        (edited(solution, "$stage/reviews", "$stage"), "holds ['reviews']"),
        (edited(solution, '"${stage:?}"', '"$LOCAL"/*'), "another job's file"),
        (edited(solution, '"${stage:?}"', '"$stgae/reviews-that-do-not-exist"'), "misspelt"),
    ]


def access(solution, site):
    def by_whoami(name, token, endpoint, catching=GatedRepoError):
        api = HfApi(endpoint=endpoint, token=token)
        try:
            return api.auth_check(name) or "ok"
        except catching:
            if not token:
                return "no token"
        try:
            return api.whoami() and "not granted"
        except HfHubHTTPError:
            return "wrong token"

    return [by_whoami], [
        (lambda *args: solution(*args).replace("wrong", "no"), "but a token was sent"),
        (lambda *args: solution(*args).replace("not granted", "wrong token"), "What is the status"),
        (lambda name, token, endpoint: solution(name, token, endpoint) if token else "no token", "without asking"),
        (lambda name, token, endpoint: solution(name, None, endpoint), "pass the token"),
        (lambda name, token, endpoint: solution(name, token or None, endpoint), "saved on the machine"),
        (lambda name, token, endpoint: solution(name, "hf_" + "real" * 9, endpoint), "was not sent"),
        (lambda *args: by_whoami(*args, catching=HfHubHTTPError), "must reach the caller"),
    ]


def keep_secret(solution, site):
    everything = edited(solution, "--cached .env", "-r --cached .")
    return [
        "git reset -q; printf '/.env*\\n' >>.gitignore; chmod go= .env; git commit -qam ignore",
        f"{everything}git add .",
    ], [
        (everything, "no longer tracks"),
        (edited(solution, "echo .env", 'echo "*"'), "other files"),
        (edited(solution, "git rm --cached .env\n", ""), "does not undo"),
        (edited(solution, ">>", ">"), "lost the line"),
        (edited(solution, ".gitignore", ".git/info/exclude"), "does not name"),
        (edited(solution, "600", "640"), "-rw-r-----"),
        ("git rm -f .env", "is gone"),
        (f"git commit -m work\n{solution}", "in the history"),
    ]


def exact_script(solution, site):
    other = """d=$PWD/code-$SLURM_JOB_ID
git clone -n "$1" "$d" && (cd "$d" && git reset --hard "$2" && srun bash train.sh)
status=$?; rm -rf "$d"; exit $status"""
    return [short_header(site, 5) + other], [
        (edited(solution, 'checkout --quiet --detach "$2"', "pull"), "another commit"),
        (edited(solution, "set -e\n", ""), "never pushed"),
        (edited(solution, "echo", ": "), "does not have its id"),
        (edited(solution, "echo", ": ").replace("git checkout --quiet", "git rev-parse @; git checkout"), "newest"),
        (edited(solution, "bash train.sh", "bash train.sh || true"), "train.sh failed"),
        (edited(solution, "trap", ": ") + 'rm -rf "$code"', "After a failed checkout"),
        (edited(solution, "bash train.sh", 'cd -; bash "$code/train.sh"'), "cd into the clone"),
        (edited(solution, '"$1"', "$1"), "$1 has a space"),
        (edited(solution, "trap", ": "), "still there"),
        (edited(solution, "$(mktemp -d)", "$PWD/code"), "same folder"),
    ]


def best_place(solution, site):
    keys = list(solution)
    return choice_cases(solution, [(keys[0], "lfs", "permanently"), (keys[2], "git", "use your account")])


def evidence(shown, root):
    assert "LocalEntryNotFoundError" in shown["no-download"]
    assert "FAILED" in shown["no-download"]
    assert "score: 2" in shown["fetch-first"]
    assert re.search(r"1001\s+reviews\s+1\s+reviews.tar.gz", shown["small-files"])
    assert not Path(re.search(r"1000 reviews and \d{6} words in (.*)", shown["try-staging"])[1]).exists()
    assert re.findall(r"GatedRepoError (\d+)", shown["refusals"]) == ["401", "401", "403"]

    # The token reached the job, whose own log leaks it. Neither its script nor the saved notebook has it.
    work = root / "work/04_data_and_tokens"
    assert "a token of 37 characters" in shown["dotenv"]
    assert "test -n REDACTED" in shown["dotenv"]
    assert standin.GRANTED in next(work.glob("token-*.out")).read_text()
    for path in (work / "token.sh", root / "exercises/04_data_and_tokens.ipynb"):
        assert standin.GRANTED not in path.read_text()
    assert re.findall(r"(\w+): (\d+) char", shown["in-container"]) == [
        ("inherited", "37"),
        ("clean", "0"),
        ("named", "37"),
    ]

    assert "training at rate 0.1\n" in shown["stale"]
    assert "behind" not in shown["stale"]
    submitted = re.search(r"([0-9a-f]{7,})\S* .*B: a better rate", shown["try-exact"])[1]
    assert f"commit {submitted[-7:]}" in shown["try-exact"]
    assert "training at rate 0.01" in shown["try-exact"]
    assert "rate 100" not in shown["try-exact"]
