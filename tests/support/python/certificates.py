"""TLS folders that `muster certs` would not make, from the openssl command."""

import shutil
import subprocess

SOUND = "subjectAltName=DNS:muster\nextendedKeyUsage=serverAuth,clientAuth"


def openssl(*words):
    return subprocess.run(
        ["openssl", *map(str, words)], check=True, capture_output=True, text=True
    ).stdout


def issue(authority, folder, days=30, extensions=SOUND):
    """`authority` is a folder with ca.crt and ca.key. Negative days are past."""
    folder.mkdir()
    (folder / "extensions").write_text(extensions)
    openssl(
        *f"req -new -nodes -subj /CN={folder.name} -newkey ec".split(),
        *("-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-keyout", folder / "tls.key", "-out", folder / "request"),
    )
    openssl(
        *("x509", "-req", "-in", folder / "request", "-days", days),
        *("-CA", authority / "ca.crt", "-CAkey", authority / "ca.key"),
        *("-extfile", folder / "extensions", "-out", folder / "tls.crt"),
    )
    shutil.copy(authority / "ca.crt", folder)
    return folder


def issue_below(signer, folder):
    """A chain of two, whose second is the certificate in the TLS folder `signer`."""
    authority = signer / "as-authority"
    authority.mkdir()
    for kind in ("crt", "key"):
        shutil.copy(signer / f"tls.{kind}", authority / f"ca.{kind}")
    with (issue(authority, folder) / "tls.crt").open("a") as chain:
        chain.write((signer / "tls.crt").read_text())
    shutil.copy(signer / "ca.crt", folder)
    return folder
