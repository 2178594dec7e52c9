"""Black-box tests of the v1 APIs. All but those in extensions/ also hold for Apache Mesos 1.12."""
