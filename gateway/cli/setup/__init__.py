"""First contact: enrolling an agent, and finding what keeps one from answering."""
