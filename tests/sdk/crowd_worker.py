"""Sixteen workers that spend one $1 run until it is killed. `python -m tests.sdk.crowd_worker N` forks N more."""

import contextlib
import os
import sys
import threading

import httpx2

import tailstop

WORKERS = 16


def work(client):
    while True:
        question = os.urandom(8).hex() + " Please look into this." * 20
        body = {"model": "gpt-4.1", "messages": [{"role": "user", "content": question}], "max_tokens": 500}
        with contextlib.suppress(Exception):
            client.post("/chat/completions", json=body)


def work_in_threads():
    with httpx2.Client(base_url=os.environ["OPENAI_BASE_URL"], verify=False) as client:
        threads = [threading.Thread(target=work, args=(client,)) for _ in range(WORKERS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def main(forks):
    with contextlib.suppress(tailstop.RunKilled), tailstop.run("crowd", id="crowd", max_usd=1):
        children = []
        for _ in range(forks):
            if (pid := os.fork()) == 0:
                work_in_threads()
                os._exit(0)
            children.append(pid)
        work_in_threads()
        for pid in children:
            os.waitpid(pid, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
