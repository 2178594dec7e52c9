"""Keeping tasks from filling the disk: quotas, a cap on logs, and collecting old sandboxes."""
