"""Write an audit, check it, and use it by name. plugins/ shows how to make one installable."""

import fairaudit
from fairaudit.datasets import make_stream
from fairaudit.testing import check_audit


class CompiledRateGap(fairaudit.CompiledAudit):
    """No two selection rates may differ by more than `limit`, give or take `allowance` people."""

    pairwise = True

    def __init__(self, limit=0.1, allowance=1):
        self.limit = limit
        self.allowance = allowance

    def kernel_parameters(self):
        return [self.allowance]

    @staticmethod
    def kernel(selected, seen, parameters, exact):
        allowance, highest, lowest = parameters[0], 0.0, 1.0
        for group in range(len(seen)):
            if seen[group]:
                highest = max(highest, (selected[group] - allowance) / seen[group])
                lowest = min(lowest, (selected[group] + allowance) / seen[group])
        return max(highest - lowest, 0.0)


if __name__ == "__main__":
    check_audit(CompiledRateGap())
    fairaudit.register("compiled_rate_gap", CompiledRateGap)
    result = fairaudit.select(
        *make_stream(random_state=0), audit="compiled_rate_gap", policy="greedy"
    )
    print(result.report)
    print(result.report.by_group)
