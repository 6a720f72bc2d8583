"""What is refused before any connection is made."""

import stat
from dataclasses import replace

import dask
import pytest
from distributed import LocalCluster, Security

from dmc_dask import DistributedMixture
from dmc_dask.dataflow.access import Access, refuse_plain_text, secured
from dmc_dask.dataflow.cluster import connect
from dmc_dask.dataflow.worker import serve
from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import refuse_credentials, write_text
from dmc_dask.io.certificates import write_certificates
from dmc_dask.io.formats import read_model
from dmc_dask.site.local import LocalSite
from tests.clusters import free_port

FAR = ["tcp://192.0.2.1:8786", "0.0.0.0:8786", "tcp://[::]:1", "tcp://127.0.0.1.example.org:1"]


@pytest.mark.parametrize("address", FAR)
def test_plain_text_beyond_loopback_needs_leave(address):
    with pytest.raises(DmcError, match="does not use TLS"):
        secured(address, "client")
    with dask.config.set(Access(insecure=True).config()):
        assert secured(address, "client")[0].startswith("tcp://")


@pytest.mark.parametrize("address", ["tcp://127.0.0.2:1", "localhost:8786", "tcp://[::1]:8786"])
def test_loopback_needs_no_tls(address):
    assert not secured(address, "worker")[1].require_encryption


@pytest.mark.parametrize("address", ["", "tcp://localhost", "tcp://a:x", "tcp://a:b@localhost:1"])
def test_a_malformed_address_is_explained(address):
    with pytest.raises(DmcError, match="HOST:PORT"):
        secured(address, "client")


@pytest.mark.parametrize("address", ["gateway://hub:8786/name.1f", "wss://hub:443"])
def test_other_encrypted_protocols_are_accepted(address, tmp_path):
    refuse_plain_text(address)
    write_certificates(str(tmp_path / "certs"), ["north"], 1)
    with dask.config.set(access_of(tmp_path / "certs/north", address).config()):
        found, security = secured(address, "client")
    assert found == address and security.require_encryption


def test_a_worker_will_not_listen_beyond_loopback_in_plain_text(tmp_path):
    site = LocalSite("north", "north.csv", home=tmp_path)
    with pytest.raises(DmcError, match="does not use TLS"):
        serve(Access(f"tcp://127.0.0.1:{free_port()}", timeout=1), site, "0.0.0.0:0")


def access_of(folder, address):
    return Access(address, *(str(folder / f"{name}.pem") for name in ("ca", "cert", "key")))


def test_certificates_admit_their_own_cluster_alone(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for folder in ours, theirs:
        write_certificates(str(folder), ["north"], 1)
    assert write_certificates(str(ours), ["north", "late"], 1) == ["late"]
    assert {stat.S_IMODE(key.stat().st_mode) for key in ours.glob("*/key.pem")} == {0o600}
    files = {
        f"tls_{role}_{name}": str(ours / f"scheduler/{name}.pem")
        for role in ("scheduler", "client")
        for name in ("cert", "key")
    }
    security = Security(tls_ca_file=str(ours / "scheduler/ca.pem"), **files)
    with LocalCluster(n_workers=0, security=security, dashboard_address=None) as cluster:
        good = access_of(ours / "late", cluster.scheduler_address)
        with connect(good) as client:
            assert client.scheduler.address.startswith("tls://127.0.0.1")
        stranger = replace(access_of(theirs / "north", good.scheduler), timeout=1)
        for access, message in {
            replace(stranger, tls_ca_file=good.tls_ca_file): "signed the certificate",
            replace(good, tls_key=stranger.tls_key): "no matching PEM",
            replace(good, scheduler=good.scheduler.replace("tls", "tcp")): "Write tls://",
            Access(good.scheduler): "needs --tls-ca-file",
        }.items():
            with pytest.raises(DmcError, match=message), connect(access):
                pass


@pytest.mark.parametrize(("sites", "message"), [(["../x"], "cannot name"), (["Compute"], "role")])
def test_certificates_need_usable_names(tmp_path, sites, message):
    with pytest.raises(DmcError, match=message):
        write_certificates(str(tmp_path / "certs"), sites, 1)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url", ["memory://user:hush@host/a.csv", "memory://host/a.csv?X-Amz-Signature=hush"]
)
def test_a_credential_in_a_url_enters_no_task(url):
    with connect() as client:
        with pytest.raises(DmcError, match="holds a credential") as caught:
            DistributedMixture(2).fit([url])
        assert not client.cluster.scheduler.transition_log
    assert "hush" not in str(caught.value)


def test_a_password_in_a_store_url_is_refused_unquoted():
    url = "memory://user:hush/hush@host/model.json"
    for use in (lambda: write_text(url, ""), lambda: read_model(url)):
        with pytest.raises(DmcError, match="holds a credential") as caught:
            use()
        assert "hush" not in str(caught.value)
    refuse_credentials("memory://host/a.csv?version=2")
