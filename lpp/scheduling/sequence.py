"""Sequence scheduling (Zheng et al., 2023): batch queries whose responses will be equally long."""

from lpp.scheduling.request import Request
from lpp.scheduling.static import StaticBatch, Vanilla
from lpp.settings import Count, settings


@settings
class SequenceScheduling(Vanilla):
    """Sort each group of queries by predicted length, and cut it into micro-batches.

    binning: round predictions up to a multiple of `cell`.
    fcr: failure collection and recomputation. Stop a batch at its largest prediction, and after
        the group recompute its unfinished queries from the start, with the full limit.
    vbs: variable batch size. Give shorter responses larger batches, at about the tokens that
        `batch_size` responses of the full limit would hold.
    """

    uses_forecasts = True
    needs_forecasts = False

    group_size: Count = 256
    binning: bool = True
    fcr: bool = True
    vbs: bool = True
    cell: Count = 50

    def plan(self) -> list[StaticBatch]:
        if self.failed:
            failed, self.failed = self.failed, []
            size = self.batch_size
            return [StaticBatch(failed[i : i + size]) for i in range(0, len(failed), size)]

        batches: list[list[Request]] = []
        for request in sorted(self.take(self.group_size), key=self._length):
            if not batches or not self._joins(batches[-1], request):
                batches.append([])
            batches[-1].append(request)
        return [StaticBatch(b, self._length(b[-1]) if self.fcr else None) for b in batches]

    def _joins(self, batch: list[Request], request: Request) -> bool:
        if len(batch) < self.batch_size:
            return True  # so a cell's small remainder merges into the next cell
        length = self._length(request)
        same_cell = self._round_up(length) == self._round_up(self._length(batch[-1]))
        # B = B0 * L0 / L. The paper prints this ratio upside down.
        return self.vbs and same_cell and len(batch) < self.batch_size * request.limit // length

    def _length(self, request: Request) -> int:
        length = request.forecast.length if request.forecast else request.limit
        return min(request.limit, self._round_up(length) if self.binning else length)

    def _round_up(self, length: int) -> int:
        return -(-length // self.cell) * self.cell
