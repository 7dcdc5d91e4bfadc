"""Steps on other links and numbers of devices, predicted from a measured step."""
