"""A worker thread with a bounded queue, one for each stage."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

MAX_PENDING_COUNT = 3  # tasks in a queue that blocks
MAX_BACKLOG_COUNT = 8  # ready tasks in a queue that can skip
MAX_BACKLOG_AGE = 0.4  # s that the oldest of them has waited, when a newer one is ready too
RECOVERY_COUNT = 5  # tasks in a row, with none skipped, that end an overload


class _Task(NamedTuple):
    future: Future[Any]
    function: Callable[[dict[str, Any]], Any]
    inputs: Mapping[str, Future[Any]]
    submit_time: float  # s

    def is_ready(self) -> bool:
        return all(future.done() and not future.cancelled() for future in self.inputs.values())


class StageExecutor:
    """Runs tasks in their order of submission, each once its inputs are done.

    can_skip: a full or old backlog is an overload, during which the queue holds only the newest
    task and cancels the others. Otherwise a full queue blocks `submit_task`.
    """

    def __init__(self, name: str, can_skip: bool) -> None:
        self.can_skip = can_skip
        self._thread, self._condition = ThreadPoolExecutor(1, name), threading.Condition()
        self._tasks: deque[_Task] = deque()
        self._is_running, self._unskipped_count = False, RECOVERY_COUNT

    def submit_task(
        self, function: Callable[[dict[str, Any]], Any], inputs: Mapping[str, Future[Any]]
    ) -> Future[Any]:
        """Return the future of `function(results of inputs)`. It fails or skips with any input."""
        task = _Task(Future(), function, inputs, time.monotonic())
        with self._condition:
            self._condition.wait_for(lambda: self.can_skip or len(self._tasks) < MAX_PENDING_COUNT)
            self._tasks.append(task)
            if not self._is_running:
                self._thread.submit(self._run_tasks)
                self._is_running = True
        for future in itertools.filterfalse(Future.done, inputs.values()):
            future.add_done_callback(lambda _: self._update_queue())
        self._update_queue()
        return task.future

    def wait_until_idle(self) -> None:
        """Block until every submitted task is done."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_running)

    def _update_queue(self) -> None:
        with self._condition:
            skipped = [t for t in self._tasks if any(map(Future.cancelled, t.inputs.values()))]
            if self.can_skip:
                # Tasks that wait for an input are bounded by that input's queue.
                ready = list(filter(_Task.is_ready, self._tasks))
                if len(ready) > 1 and self._is_overloaded(ready):
                    skipped, self._unskipped_count = skipped + ready[:-1], 0
            for task in skipped:
                self._tasks.remove(task)
            self._condition.notify_all()
        for task in skipped:
            task.future.cancel()
            task.future.set_running_or_notify_cancel()  # wakes concurrent.futures.wait

    def _is_overloaded(self, ready: list[_Task]) -> bool:
        is_late = time.monotonic() - ready[0].submit_time > MAX_BACKLOG_AGE
        return is_late or len(ready) > MAX_BACKLOG_COUNT or self._unskipped_count < RECOVERY_COUNT

    def _run_tasks(self) -> None:
        while task := self._take_task():
            if task.future.set_running_or_notify_cancel():
                try:
                    inputs = {name: future.result() for name, future in task.inputs.items()}
                    task.future.set_result(task.function(inputs))
                except Exception as error:
                    task.future.set_exception(error)

    def _take_task(self) -> _Task | None:
        with self._condition:
            self._condition.wait_for(lambda: not self._tasks or self._tasks[0].is_ready())
            self._is_running = bool(self._tasks)
            self._unskipped_count += self._is_running
            self._condition.notify_all()
            return self._tasks.popleft() if self._tasks else None
