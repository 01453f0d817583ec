"""The CPU time that the public port of two replicas adds, for each event and for each request.

    python benchmarks/relay_cost.py FOLDER_WITH_A_CONFIG --load-format dummy --cpu-threads 1

It takes the server's flags. For scale, it also shows the replicas' HTTP processes, which a single server has too.
"""

import numpy
from http_cost import cpu_seconds, over_http
from serving import serving

from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given

DEFAULTS = {"dp_size": 2, "speculative_algorithm": "NONE", "max_total_tokens": 16384, "max_stream_events": 10**6}


def measure(groups, address, rounds, streams, tokens):
    """Each group's microseconds of CPU for a request, and the events of a request."""

    def spent():
        return numpy.array([sum(map(cpu_seconds, group)) for group in groups])

    before, events = spent(), 0
    for turn in range(rounds):
        prompts = [[(turn + at) % 256] * 8 for at in range(streams)]
        events += sum(len(stream.events()) for stream in over_http(address, prompts, tokens))
    return 1e6 * (spent() - before) / (rounds * streams), events / (rounds * streams)


def main():
    given, _ = parse(make_parser("relay_cost.py", __doc__), None)
    with serving(DEFAULTS | check_given(given)) as (front, address):
        *replicas, router = front.children()
        groups = [[front], [router], replicas]
        measure(groups, address, 2, 8, 10)
        fixed, _ = measure(groups, address, 200, 1, 1)
        rows = {"a request, on a new connection": fixed}
        for streams, tokens in (1, 2000), (32, 300):
            spent, events = measure(groups, address, 1, streams, tokens)
            rows[f"an event, with {streams} streaming"] = (spent - fixed) / events
    print(f"{'us of CPU for':32}{'front':>10}{'router':>10}{'replicas':>10}")
    for name, row in rows.items():
        print(f"{name:32}" + "".join(f"{value:10.0f}" for value in row))


if __name__ == "__main__":
    main()
