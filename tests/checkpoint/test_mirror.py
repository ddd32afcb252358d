"""Copying a run to a real S3 server or a folder, and going on from there on a machine with an empty disk."""

import json
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import boto3
import pytest
import tagging
import toys
from processes import KILLED, forked, kill_self, refuse, succeed, wait_until
from ranks import on_layout, runtime

import samerun as sr
from samerun.checkpoint.remote import Remote

DATA = toys.Noisy(40), toys.Noisy(10, 1)

pytestmark = pytest.mark.xdist_group("mirror")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    controls = tmp_path_factory.mktemp("s3")
    words = [sys.executable, Path(__file__).parents[1] / "support" / "s3.py", controls]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}", controls
        process.kill()


class Bucket:
    def __init__(self, controls):
        self.name, self.outage = uuid.uuid4().hex, controls / "outage"
        self.url = f"s3://{self.name}/run"
        self._client().create_bucket(Bucket=self.name)

    def _client(self):
        return boto3.Session().client("s3")  # a new one, since this may be a forked process

    def files(self):
        listed = self._client().list_objects_v2(Bucket=self.name).get("Contents", [])
        return [each["Key"].removeprefix("run/") for each in listed]

    def steps(self):
        return [int(name.split("/")[1][5:]) for name in self.files() if name.startswith("check") and "manifest" in name]

    def read(self, name):
        return self._client().get_object(Bucket=self.name, Key=f"run/{name}")["Body"].read()

    def write(self, name, content):
        self._client().put_object(Bucket=self.name, Key=f"run/{name}", Body=content)

    def fail_at(self, name):
        self.outage.with_name("outage-at").write_text(name)

    def deny_deletes(self, pattern=""):
        self.outage.with_name("undeletable").write_text(pattern)

    def contents(self):
        listed = self._client().list_objects_v2(Bucket=self.name)["Contents"]
        return {each["Key"]: each["ETag"] for each in listed}


@pytest.fixture
def bucket(server, monkeypatch):
    variables = {"ENDPOINT_URL": server[0], "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x", "MAX_ATTEMPTS": "1"}
    for name, value in (variables | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    yield Bucket(server[1])
    for control in ("outage", "undeletable"):
        (server[1] / control).unlink(missing_ok=True)


def make(run, mirror, **options):
    saving = sr.Checkpoints(**({"every": 3, "keep": 2, "best": "loss", "mirror": mirror} | options))
    trainer = toys.trainer(run, checkpoints=saving)
    trainer.add_event_handler(sr.Events.EVALUATION_COMPLETED, lambda: sr.log("note", f"at {trainer.state.iteration}"))
    return trainer


def fit(trainer, code=0):
    """In a child, so that this process starts none of s3fs's threads."""
    outcome = forked(trainer.fit, *DATA)
    assert outcome.code == code, outcome.err
    return outcome.err


def first_steps(run):
    return [start["step"] for start in toys.record(run)["starts"]]


def test_a_machine_with_an_empty_disk_goes_on_from_the_mirror_to_the_same_bits(bucket):
    fit(make("whole", None))
    killed = toys.at_step(make("old", bucket.url), 8, lambda: wait_until(lambda: 6 in bucket.steps()) or kill_self())
    fit(killed, KILLED)
    assert "Took the run from the mirror" in fit(make("new", bucket.url))
    toys.assert_same_run("new", "whole")
    assert first_steps("new") == [0, 6]
    assert toys.scalars("new", "train/loss") == toys.scalars("whole", "train/loss")
    assert bucket.steps() == toys.saved_steps("new") == toys.saved_steps("whole")
    for name in ("metrics.jsonl", "train.log", "run.json", "model/model.safetensors", "best/model.safetensors"):
        assert bucket.read(name) == Path("new", name).read_bytes()
    assert Path("new/samples/step-00000005/note.txt").read_text() == "at 5"
    # The first machine has missed that start, and a third has only the end to fetch.
    for run in ("old", "third"):
        assert "There is nothing to train" in fit(make(run, bucket.url))
        toys.assert_same_run(run, "whole")


def test_training_goes_on_through_an_outage_in_an_upload_and_the_mirror_catches_up(bucket):
    bucket.fail_at("step-00000006/tensors")
    trainer = toys.at_step(make("run", bucket.url), 7, lambda: wait_until(bucket.outage.exists))
    toys.at_step(trainer, 14, lambda: wait_until(lambda: "tried again" in Path("run/train.log").read_text()))
    output = fit(toys.at_step(trainer, 14, bucket.outage.unlink))
    assert (output.count("Training goes on"), output.count("has caught up")) == (1, 1)
    assert bucket.steps() == toys.saved_steps("run")
    assert not any("step-00000006" in name for name in bucket.files())


def test_a_checkpoint_that_an_outage_cut_short_is_not_resumed_from(bucket):
    fit(make("whole", None))
    bucket.fail_at("step-00000006/state.json")
    killed = toys.at_step(make("old", bucket.url), 6, lambda: wait_until(lambda: 5 in bucket.steps()))
    fit(toys.at_step(killed, 8, lambda: wait_until(bucket.outage.exists) or kill_self()), KILLED)
    assert "does not start without it" in fit(make("new", bucket.url), 1)
    bucket.outage.unlink()
    assert "checkpoints/step-00000006/tensors-00000.safetensors" in bucket.files()
    fit(make("new", bucket.url))
    assert first_steps("new") == [0, 5]
    toys.assert_same_run("new", "whole")


def test_an_outage_that_lasts_is_an_error_at_the_end_and_the_same_command_makes_it_good(bucket):
    output = fit(toys.at_step(make("run", bucket.url), 4, bucket.outage.touch), 1)
    assert "the mirror is behind" in output
    assert toys.record("run")["status"] == "finished"
    bucket.outage.unlink()
    fit(make("run", bucket.url))
    assert bucket.steps() == toys.saved_steps("run")


def test_a_damaged_checkpoint_in_the_mirror_is_passed_over_and_none_whole_is_an_error(bucket):
    fit(toys.paused_at(make("old", bucket.url, best=None), 7))
    bucket.write("checkpoints/step-00000007/state.json", b"{}")
    assert "step-00000007 is damaged" in fit(toys.paused_at(make("new", bucket.url, best=None), 8))
    assert (first_steps("new"), bucket.steps()) == ([0, 6], [6, 8])
    for step in (6, 8):
        bucket.write(f"checkpoints/step-{step:08d}/manifest.json", b"{")
    assert "has checkpoints, but no whole one" in fit(make("third", bucket.url, best=None), 1)


def test_a_bucket_that_does_not_exist_is_an_error_before_training_and_is_not_made(bucket):
    for _ in range(2):
        assert "Check the URL and the credentials" in fit(make("run", "s3://mistyped/run"), 1)
    assert not Path("run/metrics.jsonl").exists()


def test_a_sharded_run_moves_through_the_mirror_to_another_layout(bucket):
    def work(layout, run, epochs):
        trainer = tagging.trainer(runtime(layout), run, checkpoints=sr.Checkpoints(mirror=bucket.url), epochs=epochs)
        trainer.fit(tagging.in_order(tagging.sentences(22)))

    on_layout("fsdp3", lambda: work("fsdp3", "old", 1))
    on_layout("tensor2", lambda: work("tensor2", "new", 2))
    assert first_steps("new") == [0, 4]
    tagging.assert_close(toys.weights("new"), dict(tagging.by_hand(tagging.sentences(22))[0]))


def test_a_folder_serves_as_a_mirror_and_keeps_the_permanent_checkpoints_that_the_new_machine_lacks():
    toys.paused_at(make("old", "mirror", keep=1, keep_every=4, best=None), 10).fit(*DATA)
    make("new", "mirror", keep=1, keep_every=4, best=None).fit(*DATA)
    assert (toys.saved_steps("mirror"), toys.saved_steps("new")) == ([4, 8, 12, 15], [12, 15])


def test_the_mirror_stands_in_for_checkpoints_that_were_lost_here():
    toys.paused_at(make("run", "mirror"), 7).fit(*DATA)
    shutil.rmtree("run/checkpoints")
    make("run", "mirror").fit(*DATA)
    assert first_steps("run") == [0, 7]


@pytest.mark.parametrize(("here", "there"), [(5, 11), (11, 5)])
def test_of_two_machines_that_have_each_missed_a_start_the_further_goes_on_and_nothing_is_lost(here, there):
    make("whole", None).fit(*DATA)
    toys.paused_at(make("first", "mirror"), 4).fit(*DATA)
    toys.paused_at(make("first", None), here).fit(*DATA)  # as in an outage
    toys.paused_at(make("second", "mirror"), there).fit(*DATA)
    make("first", "mirror").fit(*DATA)
    assert first_steps("first") == [0, 4, 11]
    toys.assert_same_run("first", "whole")
    assert toys.history("mirror") == toys.history("whole")
    (shelved,) = Path("first" if here < there else "mirror").glob("set-aside/**/*metrics.jsonl")
    assert json.loads(shelved.read_text().splitlines()[-1])["step"] == 5


@pytest.mark.long
def test_a_slow_mirror_is_no_hang_and_gets_the_checkpoints_before_an_exception(monkeypatch):
    put = Remote.put
    monkeypatch.setattr(Remote, "put", lambda *arguments: time.sleep(0.6) or put(*arguments))
    with pytest.raises(ZeroDivisionError):
        toys.at_step(make("failing", "first", best=None), 4, lambda: 1 / 0).fit(*DATA)
    assert toys.saved_steps("first") == [3]

    def work():
        saving = sr.Checkpoints(mirror="second", every=2)
        return tagging.trainer(runtime("ddp2", timeout=5), "run", checkpoints=saving).fit(tagging.sentences(22)).status

    assert on_layout("ddp2", work) == ["finished"] * 2
    assert toys.saved_steps("second")[-1] == 8


def test_going_back_sets_the_mirrors_later_checkpoints_aside():
    make("run", "mirror", keep=9, best=None).fit(*DATA)
    toys.paused_at(make("run", "mirror", keep=9, best=None), 7).fit(*DATA, resume_from=toys.checkpoint("run", 6))
    assert toys.saved_steps("mirror") == [3, 6, 7]
    assert sorted(int(path.name[5:]) for path in Path("mirror").glob("set-aside/*/checkpoints/*")) == [9, 12, 15]
    assert not Path("mirror/model").exists()


def test_a_mirror_that_cannot_serve_is_refused_and_left_as_it_is():
    make("first", "mirror").fit(*DATA)
    make("second", None).fit(*DATA)
    Path("strangers/model").mkdir(parents=True)
    Path("strangers/model/mine.txt").write_text("mine")
    Path("strangers/checkpoints/step-00001000").mkdir(parents=True)
    Path("strangers/checkpoints/step-00001000/mine.pth").write_text("mine")
    Path("strangers/run.json").write_text("{}")
    before = toys.contents("mirror") | toys.contents("strangers")
    cases = {
        "holds another run than second": ("second", "mirror"),
        "which a run would overwrite": ("third", "strangers"),
        "overlap": ("fourth", "fourth/mirror"),
        "Cannot use nowhere://host/run as a mirror": ("fifth", "nowhere://me:secret@host/run"),
        "needs a run_dir": (None, "mirror"),
    }
    for message, (run, mirror) in cases.items():
        with pytest.raises(sr.ConfigError, match=message):
            make(run, mirror).fit(*DATA)
    assert toys.contents("mirror") | toys.contents("strangers") == before


def test_from_the_command_line_fresh_starts_over_and_sets_the_mirror_aside():
    words = ["train", "classify", "train.epochs=1", "checkpoints.mirror=mirror"]
    succeed(*words)
    first = toys.record("mirror")["id"]
    shutil.rmtree("runs")
    assert "There is nothing to train" in succeed(*words).err
    assert "accuracy" in succeed("evaluate", "runs/latest").out
    assert "accept_changes" in refuse(*words, "train.lr=0.5")
    assert "Finished at" in succeed(*words, "--fresh").err
    assert toys.record("mirror")["id"] == toys.record("runs/latest")["id"] != first
    assert json.loads(next(Path("mirror/set-aside").glob("old-*/run.json")).read_text())["id"] == first


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("", []),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [("run/metrics.jsonl", []), ("", ["data.folds=2"])]),
    ],
)
def test_fresh_is_refused_and_changes_nothing_if_the_bucket_denies_deletes(bucket, pattern, keys):
    words = ["train", "classify", "train.steps=1", f"checkpoints.mirror={bucket.url}", "run_dir=run", *keys]
    succeed(*words)
    bucket.deny_deletes(pattern)
    before = bucket.contents(), toys.contents(".")
    message = refuse(*words, "--fresh")
    assert ("does not let samerun delete" in message, "use another mirror" in message) == (True, True), message
    assert (bucket.contents(), toys.contents(".")) == before


@pytest.mark.long
def test_a_bucket_that_denies_deletes_warns_once_of_pruning_and_still_gets_checkpoints_and_exports(bucket):
    bucket.deny_deletes()
    fit(make("whole", None, keep=1))
    # Both checkpoints so far are kept, so there is nothing to prune, however fast the uploads are.
    assert "does not let" not in fit(toys.paused_at(make("old", bucket.url, keep=2), 5))
    assert fit(make("old", bucket.url, keep=1)).count("does not let samerun delete") == 1
    assert {5, 15} <= set(bucket.steps())
    for name in ("best/manifest.json", "best/model.safetensors", "model/model.safetensors"):
        assert bucket.read(name) == Path("old", name).read_bytes()
    assert "There is nothing to train" in fit(make("new", bucket.url, keep=1))
    toys.assert_same_run("new", "whole")


@pytest.mark.long
def test_going_back_is_told_that_the_mirror_keeps_the_later_checkpoints_and_leaves_it_whole(bucket):
    fit(make("run", bucket.url, keep=9, best=None))
    bucket.deny_deletes()
    before = bucket.contents()
    trainer = toys.paused_at(make("run", bucket.url, keep=9, best=None), 7)
    output = forked(trainer.fit, *DATA, resume_from=toys.checkpoint("run", 6)).err
    assert ("does not let samerun delete" in output, "the mirror is behind" in output) == (True, True), output
    assert bucket.contents() == before


@pytest.mark.long
def test_a_damaged_checkpoint_that_cannot_be_deleted_is_passed_over_and_written_again(bucket):
    fit(toys.paused_at(make("old", bucket.url, best=None), 6))
    bucket.write("checkpoints/step-00000006/state.json", b"{}")
    bucket.deny_deletes()
    assert "step-00000006 is damaged" in fit(toys.paused_at(make("new", bucket.url, best=None), 6))
    assert (
        bucket.read("checkpoints/step-00000006/state.json") == (toys.checkpoint("new", 6) / "state.json").read_bytes()
    )


@pytest.mark.long
def test_a_start_that_died_before_its_first_checkpoint_does_not_block_a_bucket_that_denies_deletes(bucket):
    bucket.deny_deletes()
    bucket.write("run.json", json.dumps({"id": "earlier", "starts": [{"step": 0}]}))
    fit(make("run", bucket.url))
    assert json.loads(bucket.read("run.json"))["id"] == toys.record("run")["id"]
    (copy,) = (name for name in bucket.files() if name.startswith("set-aside/"))
    assert json.loads(bucket.read(copy))["id"] == "earlier"


@pytest.mark.long
def test_of_several_undeletable_checkpoints_of_one_step_the_last_is_resumed_from(bucket):
    bucket.deny_deletes()
    fit(make("run", bucket.url, keep=9, best=None))
    for learning_rate in (0.1, 0.2):
        trainer = make("run", bucket.url, keep=9, best=None)
        trainer.optimizer.param_groups[0]["lr"] = learning_rate
        outcome = forked(trainer.fit, *DATA, resume_from=toys.checkpoint("run", 12), accept_changes=True)
        assert outcome.code == 0, outcome.err
    trainer = make("new", bucket.url, keep=9, best=None)
    trainer.optimizer.param_groups[0]["lr"] = 0.2
    assert "There is nothing to train" in fit(trainer)
    toys.assert_same_run("new", "run")
