"""Snapshots in a real S3-compatible server."""

import json
import subprocess

import boto3
import botocore.exceptions
import pytest
from botocore.config import Config

from tests.guard.driver import in_run
from tests.support import needs
from tests.support.waiting import eventually, free_port

OWNER = {"name": "owner", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    weed, port = needs.program("weed"), free_port()
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [OWNER]}))
    ports = [f"-{part}.port{grpc}={free_port()}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")]
    command = [
        *[weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", *ports],
        *["-master.volumeSizeLimitMB=8", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"],
        *["-filer.saveToFilerLimit=65536", "-master.raftHashicorp", "-master.electionTimeout=500ms"],
        *["-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0", "-s3.config=s3.json"],
        "-s3.localSocket=s3.sock",
    ]
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    client = boto3.Session().client("s3", config=Config(retries={"total_max_attempts": 1}))

    def made():
        assert server.poll() is None, (tmp_path / "weed.log").read_text()
        try:
            return client.create_bucket(Bucket="agents")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return None

    with (tmp_path / "weed.log").open("w") as log, subprocess.Popen(command, cwd=tmp_path, stderr=log) as server:
        try:
            eventually(made, seconds=90)
            yield client
        finally:
            server.kill()


def test_a_snapshot_goes_to_s3_and_the_webhook_says_where(agent, bucket, receiver, home):
    agent.configure(f"snapshots: s3://agents/killed/\n{receiver.config}")
    agent.ask(scope=in_run(max_steps=1))

    refusal = agent.ask(scope=in_run(max_steps=1)).refusal

    assert refusal.snapshot == receiver.wait_for("run.killed")["snapshot"] == "s3://agents/killed/job.json"
    saved = json.load(bucket.get_object(Bucket="agents", Key="killed/job.json")["Body"])
    assert (saved["steps"], saved["request"]["messages"][0]["content"]) == (1, "Hello")

    agent.configure("snapshots: s3://agents-of-nobody/x")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "another")
        assert agent.ask(scope=in_run("other", max_usd=1e-6)).refusal.snapshot == str(home / "snapshots/other.json")
