from lapstrake import own_cluster

own_cluster.prepare()  # before any module here imports Ray
