"""Runs the programs that live and die with the job, such as a judge or an environment's server."""
