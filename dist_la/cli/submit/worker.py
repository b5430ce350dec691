"""What each rank of a submitted job runs.

submitit's own requeue saves inside a signal handler of rank 0 alone, and ignores the SIGTERM of a
preemption. Here a signal only sets a flag, the job saves at a step boundary, and `aftermath` requeues.
"""

import os
import sys
import threading
import time
import traceback

from dist_la.runtime.stop import Stopped, catch_stop_signals, stop_requested


def work() -> None:
    # These imports take seconds, so they come after the signals are caught.
    from dist_la.cli.commands import find_command
    from dist_la.cli.program import start_logging
    from dist_la.cli.submit.evaluations import train_and_evaluate
    from dist_la.cli.submit.job import START_MARK, JobFolder, Order
    from dist_la.config import build
    from dist_la.errors import UsageError

    print(START_MARK, time.ctime(), file=sys.stderr, flush=True)
    start_logging()
    order, environment = Order.of_this_job(), dict(os.environ)
    os.chdir(order.directory)
    if order.profile.executor == "local":
        rank, size = environment["SUBMITIT_LOCAL_GLOBALID"], str(order.profile.num_ranks)
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    is_main = os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == "0"
    note = JobFolder(order.folder).note_outcome if is_main else lambda **_: None
    threading.Thread(target=_leave_in_time, args=[order.profile.signal_delay_s], daemon=True).start()

    try:
        note(state="running")
        command, _ = find_command(order.command.split())
        settings = build(command.settings_class, order.settings)
        if order.command == "train":
            train_and_evaluate(settings, order, environment, is_main)
        else:
            command.run(settings)
        note(state="done")
    except Stopped:
        note(state="stopped")  # and exit with 0, or srun would kill the ranks that are still leaving
    except UsageError as error:
        sys.exit(f"error: {error}")
    except Exception:
        sys.exit(f"error: {traceback.format_exc()}")


def _leave_in_time(signal_delay: int) -> None:
    """Give up the step in hand, such as a long clustering, while the job can still be requeued."""
    while not stop_requested():
        time.sleep(0.5)
    time.sleep(0.6 * signal_delay)
    print("error: the job could not save in time. Raise timeout_min or signal_delay_s", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    with catch_stop_signals():
        work()
    sys.exit()  # submitit would try to pickle this module as the result
