"""The native-cpu back end: a bundle's programs, run by our own int8 kernels. The C++ is in cpp/."""
