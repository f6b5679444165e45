# These need system tools, and run only when named, as `make test-image` and `make test-ray` do.
collect_ignore = ["test_configs.py", "test_image.py", "test_ray.py"]
