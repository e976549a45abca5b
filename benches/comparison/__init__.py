"""Alternates Ringway with MPI libraries on the same workloads, and reports on the targets."""
