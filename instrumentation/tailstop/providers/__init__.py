"""The providers' wire formats, one file each."""
