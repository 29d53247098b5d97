"""Prints the IP address at which the other nodes of a SLURM job reach this node. ray.sbatch runs it."""

import ipaddress
import os
import re
import socket
import subprocess


def find_head_address() -> str:
    """Returns this node's NodeAddr as an IP address.

    NodeAddr defaults to the hostname, which Debian's /etc/hosts maps to 127.0.1.1. In that case, this returns the
    source address of the route to another node of the job, or 127.0.0.1 if the job has no other node.
    """
    command = ["scontrol", "--oneliner", "show", "node", os.environ["SLURM_JOB_NODELIST"]]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    node_addresses = dict(re.findall(r"^NodeName=(\S+).*? NodeAddr=(\S+)", output, re.MULTILINE))
    address = socket.gethostbyname(node_addresses.pop(os.environ["SLURMD_NODENAME"]))
    if not ipaddress.ip_address(address).is_loopback:
        return address
    with socket.socket(type=socket.SOCK_DGRAM) as route_socket:
        route_socket.connect((next(iter(node_addresses.values()), "127.0.0.1"), 1))  # a UDP connect sends no packet
        return route_socket.getsockname()[0]


if __name__ == "__main__":
    print(find_head_address())
