"""The run's secret: where it comes from, and the keys that are derived from it."""

import datetime
import hashlib
import hmac
import ipaddress
import os
import socket

from skerry.config.diloco import DilocoConfig, split_address
from skerry.config.load import read_text
from skerry.errors import InputError

VARIABLE = "SKERRY_SECRET"
SERVER_NAME = "skerry"
_SHORTEST = 16
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551  # Of the curve P-256.


def read_secret(file: str | None) -> str | None:
    secret = read_text(file, "secret file") if file else os.environ.get(VARIABLE)
    if secret is not None and len(secret := secret.strip()) < _SHORTEST:
        raise InputError(
            f"the run's secret is under {_SHORTEST} characters, so it could be guessed. Make one with: "
            "python3 -c 'import secrets; print(secrets.token_hex())'"
        )
    return secret


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except (OSError, ValueError):
        return False


def endpoint(diloco: DilocoConfig) -> tuple[str, str]:
    """The address to listen on, and the host to tell the others. Refuses what is unsafe or unreachable."""
    import psutil

    assert diloco.coordinator
    secret = read_secret(diloco.secret_file)
    bind = diloco.bind
    interfaces = psutil.net_if_addrs()
    if bind in interfaces:
        found = sorted((a.family, a.address) for a in interfaces[bind] if a.family in (socket.AF_INET, socket.AF_INET6))
        bind = found[0][1] if found else bind
    try:
        address = ipaddress.ip_address(bind)
    except ValueError:
        raise InputError(
            f"diloco.bind = {diloco.bind!r} is neither an IP address nor an interface that has one. "
            f"The interfaces here are {', '.join(interfaces)}."
        ) from None
    if not address.is_loopback and not secret and not diloco.insecure:
        raise InputError(
            f"diloco.bind = {diloco.bind!r} would let anyone who can reach it read the model and alter merges. "
            f"Give every island the same {VARIABLE}, or set diloco.insecure = true."
        )
    if address.is_unspecified and not diloco.advertise:
        raise InputError(f"diloco.bind = {bind!r} is no address to connect to. Set diloco.advertise as well.")
    if address.is_loopback and not diloco.advertise and not is_loopback(split_address(diloco.coordinator)[0]):
        raise InputError(
            f"the coordinator {diloco.coordinator} is not on loopback, but this island would listen only there, "
            "where no other machine can reach it. Set diloco.bind to an address or interface that they can."
        )
    return bind, diloco.advertise or bind


class Keys:
    """Everyone who has the secret derives the same keys, so holding them is the proof of membership."""

    def __init__(self, secret: str) -> None:
        derived = hashlib.scrypt(secret.encode(), salt=b"skerry run secret 1", n=1 << 14, r=8, p=1, dklen=128)
        self._signing = derived[:32]
        self._authority = derived[32:80]
        self._own = derived[80:]

    def sign(self, text: str) -> str:
        return hmac.new(self._signing, text.encode(), "sha256").hexdigest()

    def certificates(self) -> tuple[bytes, bytes, bytes]:
        """As PEM: the authority's certificate, a private key, and that key's certificate."""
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
                .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
                .sign(authority, hashes.SHA256())
                .public_bytes(serialization.Encoding.PEM)
            )

        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return (
            certificate("skerry authority", authority),
            own.private_bytes(*form),
            certificate(SERVER_NAME, own),
        )
