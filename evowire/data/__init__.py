"""Loading, splitting and scaling of user data. The entry point is `loading.load_dataset`."""
