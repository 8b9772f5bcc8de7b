def check_cluster(address: str) -> None:
    pass
