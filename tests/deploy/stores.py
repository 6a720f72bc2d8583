"""SeaweedFS as an S3 server, with dummy keys."""

import json

from tests.clusters import free_port

SECRET = "dummy-secret-5f3a"


def identity(name, actions):
    keys = [{"accessKey": f"{name}-key", "secretKey": SECRET}]
    return {"name": name, "credentials": keys, "actions": actions}


def credentials(name, url):
    """As a process's environment."""
    return {
        "AWS_ACCESS_KEY_ID": f"{name}-key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": url,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def weed_options(folder, port, identities, address="127.0.0.1"):
    (folder / "weed").mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    ports |= {"s3.port": port, "s3.port.iceberg": 0}
    return (
        f"-logdir={folder}", "server", "-dir=weed", f"-ip={address}", "-master.telemetry=false",
        "-master.volumeSizeLimitMB=16", "-volume.max=32", "-volume.minFreeSpace=0",
        "-s3", "-s3.config=s3.json", *(f"-{name}={number}" for name, number in ports.items()),
    )  # fmt: skip
