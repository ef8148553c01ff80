"""The minimal one-actor Ray Data job, on the same embedded Ray that `hachimi extract` starts."""

from hachimi_ray.cluster.connect import connect


class Nothing:
    def __call__(self, batch: dict) -> dict:
        return batch


if __name__ == "__main__":
    with connect("local"):
        import ray.data

        pool = ray.data.ActorPoolStrategy(size=1)
        ray.data.from_items([0]).map_batches(Nothing, compute=pool, num_cpus=0).take_all()
