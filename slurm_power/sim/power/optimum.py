"""The most work that any caps could get from each second: a linear program that knows every load and curve."""

from collections.abc import Sequence

import highspy
import numpy as np

from slurm_power.errors import SlurmPowerError
from slurm_power.sim.power.hall import Hall, JobsInSecond, ScheduledJob


class Optimum:
    """A variable is how much of one stretch of a job's curve is used, times the job's load.

    So only bounds change from second to second, and the solver goes on from its last answer.
    """

    def __init__(self, hall: Hall, jobs: Sequence[ScheduledJob]) -> None:
        self._hall = hall
        self._solver = solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.changeObjectiveSense(highspy.ObjSense.kMaximize)

        for _ in hall.ratings:
            solver.addRow(-highspy.kHighsInf, 0, 0, np.array([], dtype=np.int32), np.array([]))
        # One more than there are jobs, for the nodes that have none.
        self._lowest_w, self._lowest_pace = np.zeros((2, len(jobs) + 1))
        owners = []
        for i, job in enumerate(jobs):
            draws_w, paces = job.curve.frontier(hall.min_w[job.nodes[0]])
            self._lowest_w[i], self._lowest_pace[i] = draws_w[0], paces[0]
            gpus = np.zeros(len(hall.nodes))
            gpus[job.nodes] = hall.gpus[job.nodes]
            under = hall.loads.of_nodes(gpus)
            rows = np.flatnonzero(under).astype(np.int32)
            for more_w, more_pace in zip(np.diff(draws_w), np.diff(paces), strict=True):
                solver.addCol(more_pace * gpus.sum(), 0, 0, len(rows), rows, more_w * under[rows])
                owners.append(i)
        self._owners = np.array(owners, dtype=np.intp)
        self._columns = np.arange(len(owners), dtype=np.int32)

    def work_gpu_s(self, moment: JobsInSecond) -> float:
        """Where even the lowest limits pass a target, the jobs under it stay at those limits."""
        hall, solver = self._hall, self._solver
        lowest_work = float(hall.gpus @ (moment.load * self._lowest_pace[moment.job]))
        if not len(self._columns):
            return lowest_work
        lowest_w = hall.idle_w + moment.load * (self._lowest_w[moment.job] - hall.idle_w)
        room_w = hall.target_w - hall.loads.total_w(hall.overhead_w(moment.load) + hall.gpus * lowest_w)
        load = np.zeros(len(self._lowest_w))
        load[moment.job] = moment.load
        solver.changeColsBounds(len(self._columns), self._columns, np.zeros(len(self._columns)), load[self._owners])
        for row, watts in enumerate(np.maximum(room_w, 0).tolist()):
            solver.changeRowBounds(row, -highspy.kHighsInf, watts)
        solver.run()
        if (status := solver.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
            why = solver.modelStatusToString(status)
            raise SlurmPowerError(f"the solver found no optimum at {moment.time_s} s ({why}); try another --seed")
        return lowest_work + float(solver.getObjectiveValue())
