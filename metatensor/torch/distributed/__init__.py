"""One rank of many: collectives, DTensors and a process group that sends nothing."""
