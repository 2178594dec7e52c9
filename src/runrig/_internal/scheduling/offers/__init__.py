"""The parts of the allocator that make offers."""
