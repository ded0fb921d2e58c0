"""PPO through the flow and S3, with SIGKILL at random moments. `make test-soak` runs this.

`SOAK_KILLS` and `SOAK_SEED` set the number of kills and the seed of their victims and delays. A run that finishes
before the kills are used up is checked, and begun again.
"""

import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress

import torch
from rig import copy_workspace
from workspace_kit import command, events, leftovers, make_workspace, start, weights

from rlhf_core.storage.journal import Journal

KILLS, SEED = int(os.environ.get("SOAK_KILLS", 100)), int(os.environ.get("SOAK_SEED", 0))
VICTIMS = {"policy": 30, "critic": 10, "reward": 5, "sampler": 20, "driver": 15, "flow": 12, "store": 8}
SETTINGS = {
    "ppo": {"steps": 60, "rollout_batch_size": 16, "kl_target": 1.0, "learning_rate": 0.0003, "ema_decay": 0.9},
    "roles.policy": {"workers": 2, "zero_stage": 3},
    "roles.sampler.sync": "direct",
    "checkpoint_every_steps": 2,
    "max_restarts": 1000,
}
#: A kill comes at most this long after training has gone on again or, for a share of them, after the kill before.
WINDOW_SECONDS, EARLY_SHARE = 3, 0.25


class Soak:
    def __init__(self, start_from, unbroken, folder, environment, seaweed):
        self.start_from, self.unbroken, self.root = start_from, unbroken, folder / "soaked"
        self.environment, self.seaweed = environment, seaweed
        self.chance, self.kills, self.moments, self.runs = random.Random(SEED), Counter(), Counter(), 0
        #: Whether a kill explains why the flow should fail.
        self.may_fail = False
        self.killed_at = self.stage_killed_at = 0.0
        self.begin()

    def begin(self):
        shutil.rmtree(self.root, ignore_errors=True)
        copy_workspace(self.start_from, self.root)
        self.start_flow()

    def start_flow(self):
        line = 'exec rlhf run ppo >> "$0" 2>&1'
        self.flow = start(self.root, "sh", "-c", line, self.root.parent / "flows.log", environment=self.environment)
        self.may_fail = False

    def has_finished(self):
        """Start the flow again if a kill has ended it."""
        if self.flow.poll():
            assert self.may_fail, (self.root.parent / "flows.log").read_text()[-3000:]
            self.start_flow()
        return self.flow.poll() == 0

    def compare(self):
        for output in ("models/ppo", "models/ppo/ema"):
            torch.testing.assert_close(weights(self.root / output), weights(self.unbroken / output), atol=0, rtol=0)
        assert (self.root / "plots/ppo.json").read_text() == (self.unbroken / "plots/ppo.json").read_text()
        assert not leftovers(self.root)
        self.runs += 1

    def wait(self, condition):
        deadline = time.monotonic() + 600
        while not (found := condition()):
            assert time.monotonic() < deadline, "the run hangs"
            if self.has_finished():
                self.compare()
                self.begin()
            time.sleep(0.05)
        return found

    def new_workers(self):
        started = [event for event in events(self.root, "ppo") if event["kind"] == "workers"]
        return started and started[-1]["time"] > self.killed_at and started[-1]["workers"]

    def trains_again(self):
        newest = [event for event in events(self.root, "ppo") if event["kind"] in ("workers", "step")][-1:]
        return self.new_workers() and newest[0]["kind"] == "step"

    def pid_of(self, victim):
        progress = Journal(self.root, "ppo").progress()
        if victim == "flow":
            return self.flow.poll() is None and self.flow.pid
        if progress.get("state") != "running" or progress["start"]["time"] < self.stage_killed_at:
            return None
        if victim == "driver":
            return progress["start"]["pid"]
        ranks = [worker["pid"] for worker in self.new_workers() or () if worker["role"] == victim]
        return ranks and self.chance.choice(ranks)

    def kill_one(self):
        (victim,) = self.chance.choices(list(VICTIMS), list(VICTIMS.values()))
        is_early = self.chance.random() < EARLY_SHARE
        self.wait(lambda: is_early or self.trains_again())
        moment = time.monotonic() + self.chance.uniform(0, WINDOW_SECONDS) * (3 if is_early else 1)
        self.wait(lambda: time.monotonic() > moment)
        pid = None if victim == "store" else self.wait(lambda: self.pid_of(victim))
        progress = Journal(self.root, "ppo").progress()
        with suppress(ProcessLookupError):
            if pid:
                os.kill(pid, signal.SIGKILL)
                self.killed_at = time.time()
            else:
                self.seaweed.kill()
                self.seaweed.start()
            if victim in ("driver", "flow"):
                self.stage_killed_at = self.killed_at
            # A stage that starts while the store is down refuses to, by design.
            self.may_fail |= victim in ("driver", "flow", "store")
            self.kills[victim] += 1
            self.moments[progress.get("activity") or progress.get("phase")] += 1
            print(f"{self.kills.total()}: {victim}, at {progress.get('phase')} {progress.get('step')}", flush=True)


def test_a_run_that_is_killed_again_and_again_ends_with_the_weights_of_an_unbroken_one(tmp_path, seaweed, prefect_url):
    environment = {**seaweed.server.environment, "PREFECT_API_URL": prefect_url}
    root = make_workspace(tmp_path / "start", {**SETTINGS, "store": f"s3://{seaweed.server.bucket}/soak"})
    command(root, "rlhf", "run", "reward", environment=environment)
    command(unbroken := copy_workspace(root, tmp_path / "unbroken"), "rlhf", "run", "ppo", environment=environment)

    soak = Soak(root, unbroken, tmp_path, environment, seaweed)
    while soak.kills.total() < KILLS:
        soak.kill_one()
    while not soak.has_finished():
        time.sleep(0.2)
    soak.compare()
    print(f"{soak.runs} runs equal the unbroken one. Kills: {dict(soak.kills)}. Moments: {dict(soak.moments)}")
