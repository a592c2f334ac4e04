"""An SB3 run beside another script, under a real cgroup limit on a much larger host.

    tests/kernel/in-vm --limit 1G --ram 4G --shm 2G --timeout 1500 -- \\
        python tests/integrations/sb3_under_limit.py

This is a report from SB3's tracker at 1/64 of its size: a 64 GB container, 40 GB of it in use,
and a buffer of 30 GB. It is not part of the test suite, since importing torch under emulation
takes minutes. It exits with 0 if the run is refused. With --stock it then tries SB3's own buffer,
and the guest can thrash for a long time before the kernel kills that.
"""

import mmap
import os
import sys
import traceback
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from stable_baselines3 import SAC

import shmbuf
from shmbuf.integrations.sb3 import ShmReplayBuffer

MIB = 1 << 20
IN_USE_BYTES = 640 * MIB
WIDTH = 65_536
BUFFER_SIZE = 960  # transitions of 512 KiB


class Wide(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (WIDTH,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.ones(WIDTH, np.float32), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def train(**options):
    model = SAC(
        "MlpPolicy",
        Wide(),
        buffer_size=BUFFER_SIZE,
        learning_starts=BUFFER_SIZE,
        # The buffer fills before the first update, and a real optimizer imports for minutes more.
        policy_kwargs={"net_arch": [2], "optimizer_class": lambda *_, **__: None},
        ent_coef=0.1,
        **options,
    )
    model.learn(BUFFER_SIZE)


def in_child(**options):
    """Returns the exit code: 0 if it trained, 3 if it was refused, or minus a signal's number."""
    sys.stdout.flush()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = 0
    try:
        Path("/proc/self/oom_score_adj").write_text("1000")  # or the other script might be chosen
        warnings.filterwarnings("error", message=".*enough memory.*")
        train(**options)
    except BaseException as error:
        print("".join(traceback.format_exception_only(error)), flush=True)
        code = 3 if isinstance(error, shmbuf.BudgetExceeded) else 1
    os._exit(code)


def main():
    if "JOB_CGROUP" not in os.environ:
        sys.exit(__doc__)
    (cgroup,) = (limit for limit in shmbuf.plan(_tiny()).limits if limit.name == "cgroup")
    other_script = mmap.mmap(
        -1, IN_USE_BYTES - cgroup.used_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    )
    print(f"psutil sees {psutil.virtual_memory().available // MIB} MiB available\n")
    print("== ShmReplayBuffer")
    ours = in_child(replay_buffer_class=ShmReplayBuffer)
    if "--stock" in sys.argv:
        print("== the stock ReplayBuffer")
        print(f"exit code {in_child()}")
    other_script.close()
    return int(ours != 3)


def _tiny():
    return {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 1)}


if __name__ == "__main__":
    sys.exit(main())
