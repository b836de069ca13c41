"""What a buffer keeps: fields, rings, the episode table, start queues and priorities."""
