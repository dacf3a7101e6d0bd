"""The bar of `Graph.run`."""

from collections.abc import Callable, Iterable

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn


class ProgressBar(Progress):
    """It asks for the rounds whenever its own thread draws it, so the thread that waits has nothing to do."""

    def __init__(self, times: int, rounds: Callable[[], int]) -> None:
        self._rounds = rounds
        columns = "rounds", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        super().__init__(*columns, console=Console(stderr=True), redirect_stdout=False)
        self.add_task("", total=times)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self._rounds())
        return super().get_renderables()
