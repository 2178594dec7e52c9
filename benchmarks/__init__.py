"""A black-box load generator for anything that speaks the Mesos v1 HTTP APIs."""
