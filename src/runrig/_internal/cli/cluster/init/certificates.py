"""A cluster's own certificate authority. Certificates and keys come and go as PEM text."""

import datetime
import ipaddress
from typing import TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from runrig._internal.auth.certificate_series import as_successor

_YEARS = 100  # Every user holds a copy of the authority, which --renew cannot replace.
_YEAR = datetime.timedelta(days=365)
# Apple allows 825 days under an authority that the user added, and 398 under its own.
_LIFETIME = datetime.timedelta(days=397)
_CLOCK_SKEW = datetime.timedelta(days=1)
_PURPOSES = x509.ExtendedKeyUsage(
    [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
)
_USAGES = [
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
]

E = TypeVar("E", bound=x509.ExtensionType)


def new_authority() -> tuple[str, str]:
    """Return a new authority's certificate, without constraints, and its key."""
    key = _new_key()
    name = _name(f"Runrig cluster {x509.random_serial_number() % 16**8:08x}")
    return _signed(_authority_draft(name, key), name, key), _key_text(key)


def reissue(authority: str, authority_key: str, names: list[str] | None) -> str:
    """Return another certificate for the authority. With `names`, it vouches only for TLS there."""
    name, key = _load_authority(authority, authority_key)
    draft = _authority_draft(name, key)
    if names:
        draft = draft.add_extension(_constraints(names), critical=True)
        draft = draft.add_extension(_PURPOSES, critical=False)
    return _signed(draft, name, key)


def issue(authority: str, authority_key: str, names: list[str]) -> str:
    """Return a server's certificate, its key, and a successor for each year of the authority's."""
    issuer, key, now = _load_authority(authority, authority_key), _new_key(), _now()
    draft = (
        _draft(_name(names[0][:64]), key, "digital_signature")
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_PURPOSES, critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_alternative, names)), critical=False)
    )
    end = now + _YEARS * _YEAR
    first, *later = (
        _signed(draft.not_valid_before(start).not_valid_after(min(start + _LIFETIME, end)), *issuer)
        for start in (now + year * _YEAR for year in range(_YEARS))
    )
    return first + _key_text(key) + "".join(map(as_successor, later))


def names_in(certificate: str, file: str) -> list[str]:
    """Return the host names and addresses in a server's certificate. `file` is for errors."""
    names = _extension(_load(certificate, file), x509.SubjectAlternativeName)
    if not names:
        raise ValueError(f"{file} names no host")
    return [str(name.value) for name in names]


def constraints_of(authority: str) -> frozenset[x509.GeneralName]:
    """Return the names that the authority may vouch for; none if it may vouch for any."""
    found = _extension(_load(authority, "ca.pem"), x509.NameConstraints)
    return frozenset(found.permitted_subtrees or () if found else ())


def _constraints(names: list[str]) -> x509.NameConstraints:
    """Return constraints that permit only `names`.

    A kind of name that is not listed is not constrained, so `names` must have an address.

    A permitted name brings all that are beneath it, which for a master called `dev` is a top-level
    domain. A leading dot excludes those. It is not in RFC 5280, so it is used only for such names.
    """
    general = list(dict.fromkeys(map(_alternative, names)))
    hosts = [name.value for name in general if isinstance(name, x509.DNSName)]
    networks = [ipaddress.ip_network(n.value) for n in general if isinstance(n, x509.IPAddress)]
    beneath = [
        x509.DNSName(f".{host}")
        for host in hosts
        if host.isalpha()
        and host != "localhost"
        and not any(other.endswith(f".{host}") for other in hosts)
    ]
    permitted = [*map(x509.DNSName, hosts), *map(x509.IPAddress, networks)]
    return x509.NameConstraints(permitted, beneath or None)


def _load_authority(certificate: str, key: str) -> tuple[x509.Name, ec.EllipticCurvePrivateKey]:
    issuer = _load(certificate, "ca.pem")
    try:
        signer = serialization.load_pem_private_key(key.encode(), None)
    except (TypeError, ValueError):
        raise ValueError("ca.key holds no key, or an encrypted one") from None
    if not (
        isinstance(signer, ec.EllipticCurvePrivateKey)
        and signer.public_key() == issuer.public_key()
    ):
        raise ValueError("ca.key is not the key of ca.pem; is it another cluster's?")
    return issuer.subject, signer


def _load(certificate: str, file: str) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(certificate.encode())
    except ValueError:
        raise ValueError(f"{file} holds no certificate") from None


def _extension(certificate: x509.Certificate, kind: type[E]) -> E | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, use: str
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .add_extension(x509.KeyUsage(**{name: name == use for name in _USAGES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _authority_draft(name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    return (
        _draft(name, key, "key_cert_sign")
        .not_valid_before(_now())
        .not_valid_after(_now() + _YEARS * _YEAR)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    )


def _signed(
    draft: x509.CertificateBuilder, issuer: x509.Name, signer: ec.EllipticCurvePrivateKey
) -> str:
    identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = (
        draft.issuer_name(issuer)
        .serial_number(x509.random_serial_number())
        .add_extension(identifier, critical=False)
        .sign(signer, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def _now() -> datetime.datetime:
    """Return the present less `_CLOCK_SKEW`, so that a slow clock accepts a new certificate."""
    return datetime.datetime.now(datetime.UTC) - _CLOCK_SKEW


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _key_text(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name.removesuffix("."))
