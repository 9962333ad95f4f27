"""The native-cpu back end: a bundle's programs, run by our own kernels. The C++ is in cpp/."""
