"""What the queue knows and stores."""
