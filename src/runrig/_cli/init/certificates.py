"""A cluster's own certificate authority. Each function returns PEM text."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFETIME = datetime.timedelta(days=3650)
_AUTHORITY_LIFETIME = 10 * _LIFETIME  # Every user holds a copy, which --renew cannot replace.
_CLOCK_SKEW = datetime.timedelta(days=1)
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


def new_authority() -> tuple[str, str]:
    """Its certificate and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"Runrig cluster {x509.random_serial_number() % 16**8:08x}")
    draft = _draft(name, key, "key_cert_sign", _AUTHORITY_LIFETIME).issuer_name(name)
    draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _signed(draft, key), _key_text(key)


def issue(authority: str, authority_key: str, names: list[str]) -> str:
    """A server's certificate, followed by its key."""
    issuer, signer = _load_authority(authority, authority_key)
    key = ec.generate_private_key(ec.SECP256R1())
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    draft = (
        _draft(_name(names[0][:64]), key, "digital_signature", _LIFETIME)
        .issuer_name(issuer.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_alternative, names)), critical=False)
    )
    return _signed(draft, signer) + _key_text(key)


def _load_authority(
    certificate: str, key: str
) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    try:
        issuer = x509.load_pem_x509_certificate(certificate.encode())
    except ValueError:
        raise ValueError("ca.pem holds no certificate") from None
    try:
        signer = serialization.load_pem_private_key(key.encode(), None)
    except (TypeError, ValueError):
        raise ValueError("ca.key holds no key, or an encrypted one") from None
    if not (
        isinstance(signer, ec.EllipticCurvePrivateKey)
        and signer.public_key() == issuer.public_key()
    ):
        raise ValueError("ca.key is not the key of ca.pem; is it another cluster's?")
    return issuer, signer


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, use: str, lifetime: datetime.timedelta
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.KeyUsage(**{name: name == use for name in _USAGES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _signed(draft: x509.CertificateBuilder, signer: ec.EllipticCurvePrivateKey) -> str:
    identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = draft.add_extension(identifier, critical=False).sign(signer, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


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
