"""Many runs through one agent process and one collector, with the memory of each as they go."""

import argparse
import os

import httpx2
import psutil

import tailstop
from benchmarks import span_load as load

REPLY = {
    "model": "gpt-4.1",
    "choices": [{"finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}],
    "usage": {"prompt_tokens": 500, "completion_tokens": 20},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=86_400, help="one a second for a day")
    runs = parser.parse_args().runs
    client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json=REPLY)))
    with load.warm_collector() as collector:
        os.environ["TAILSTOP_HOME"] = str(collector.home)
        processes = psutil.Process(), psutil.Process(collector.process.pid)
        print(f"{'runs':>8}{'agent MB':>10}{'collector MB':>14}")
        for number in range(1, runs + 1):
            with tailstop.run("job", session=number // 3, max_usd=1):
                request = {"model": "gpt-4.1", "messages": [{"role": "user", "content": f"Job {number}. " * 100}]}
                client.post("http://127.0.0.1/v1/chat/completions", json=request)
            if number % (runs // 8) == 0:
                agent, server = (process.memory_info().rss >> 20 for process in processes)
                print(f"{number:>8,}{agent:>10}{server:>14}", flush=True)
        tailstop.shutdown()
        print(f"{collector.get('tail', task='job')['runs']:,} runs stored")


if __name__ == "__main__":
    main()
