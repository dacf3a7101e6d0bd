"""What every algorithm shares: taking arguments in, planning launches once per signature, and delivering results.

An algorithm is a public function and a planner. The function hands its arguments to a `Call`. On the first call of its
kind, the planner gets stand-ins for them, checks them, declares results and scratch on a `Plan`, lists its
launches, and returns the NumPy version. Later calls only allocate, fill in addresses and sizes, and launch.
"""
