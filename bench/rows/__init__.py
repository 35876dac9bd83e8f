"""One module for each row of the benchmark. Each has `async def measure(plan) -> Row`."""
