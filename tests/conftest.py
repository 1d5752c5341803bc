from hypothesis import settings

# Run the same examples every time. There is no deadline, since the first example may compile kernels.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
