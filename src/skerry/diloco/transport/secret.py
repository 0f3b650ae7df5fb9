"""The run's secret: where it comes from, and the keys that are derived from it."""

import datetime
import hashlib
import hmac
import os
import ssl
import tempfile

from skerry.config.load import read_text
from skerry.errors import InputError

VARIABLE = "SKERRY_SECRET"
_SHORTEST = 16
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551  # Of the curve P-256.


def read_secret(file: str | None) -> str | None:
    secret = read_text(file, "secret file") if file else os.environ.get(VARIABLE)
    if secret is not None and len(secret := secret.strip()) < _SHORTEST:
        raise InputError(
            f"the run's secret is empty or under {_SHORTEST} characters, so it could be guessed. Make one with: "
            "python3 -c 'import secrets; print(secrets.token_hex())'"
        )
    return secret


class Credentials:
    """Everyone who has the secret derives the same keys, so holding them is the proof of membership."""

    def __init__(self, secret: str) -> None:
        derived = hashlib.scrypt(secret.encode(), salt=b"skerry run secret 1", n=1 << 14, r=8, p=1, dklen=128)
        self.sealing = hmac.digest(derived[:32], b"\0store", "sha256")
        """An AES-256 key, for the objects in a store."""
        self._authority = derived[32:80]
        self._own = derived[80:]

    def tls(self, is_server: bool) -> ssl.SSLContext:
        """For mutual TLS, in which each end accepts only one that has the secret, at whatever address."""
        authority, own = self._certificates()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=authority.decode())
        with tempfile.NamedTemporaryFile() as file:  # `ssl` reads a key only from a file. No other user can open it.
            file.write(own)
            file.flush()
            context.load_cert_chain(file.name)
        return context

    def _certificates(self) -> tuple[bytes, bytes]:
        """As PEM: the authority's certificate, and a private key with its own."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        authority, own = (
            ec.derive_private_key(int.from_bytes(seed) % (_ORDER - 1) + 1, ec.SECP256R1())
            for seed in (self._authority, self._own)
        )

        def certificate(name: str, key: ec.EllipticCurvePrivateKey) -> bytes:
            subject, issuer = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (name, "skerry authority"))
            always = datetime.datetime(2000, 1, 1), datetime.datetime(2999, 1, 1)
            serial_number = 2 if key is own else 1
            return (
                x509.CertificateBuilder(issuer, subject, key.public_key(), serial_number, *always)
                .add_extension(x509.BasicConstraints(ca=key is authority, path_length=None), critical=True)
                .sign(authority, hashes.SHA256())
                .public_bytes(serialization.Encoding.PEM)
            )

        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return certificate("skerry authority", authority), own.private_bytes(*form) + certificate("skerry", own)


def credentials_from(file: str | None) -> Credentials | None:
    secret = read_secret(file)
    return Credentials(secret) if secret else None
