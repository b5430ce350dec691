"""A profile: where jobs run and what they ask for, in submitit's words."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dist_la.config import Settings, build, merge

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]*$")]  # a line break would end its #SBATCH comment


class Profile(Settings):
    executor: Literal["slurm", "local"] = "slurm"
    """`local` runs on this machine, in the background, and never requeues."""
    partition: Line | None = None
    """The SLURM partition to run in."""
    account: Line | None = None
    """The SLURM account to charge."""
    qos: Line | None = None
    """The SLURM quality of service (QOS) to ask for."""
    constraint: Line | None = None
    """Features that the nodes must have."""
    exclude: Line | None = None
    """Nodes to avoid."""
    nodes: PositiveInt = 1
    """How many nodes the job gets."""
    tasks_per_node: PositiveInt = 1
    """Ranks on each node; one per GPU."""
    cpus_per_task: PositiveInt = 1
    """Cores for a rank and its loader workers."""
    gpus_per_node: NonNegativeInt = 0
    """GPUs on each node. With 0, the job runs on the CPU."""
    gpu_type: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    """The kind of GPU to ask for, as the cluster names it, such as h100."""
    exclusive: bool = False
    """Share the nodes with no other job."""
    requeue: bool = True
    """Put the job back into the queue after its time limit, a preemption or a crash."""
    mem_gb: PositiveFloat | None = None
    """Memory on each node, in GB."""
    timeout_min: PositiveInt = 1440
    """The time limit in minutes. A job that nears it saves and is requeued."""
    signal_delay_s: int = Field(120, ge=10, le=65_535)
    """How many seconds before the time limit the job is told to save."""
    max_failures: PositiveInt = 3
    """A job is no longer requeued once it has ended this many times in a row without saving any progress."""
    setup: tuple[str, ...] = ()
    """Shell lines that run before the job, such as `module load cuda`."""
    additional_parameters: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], Line | None] = Field(default_factory=dict)
    """Any other sbatch options, by their long names. One that is `true` or has no value is a flag."""
    evaluation: dict[str, Any] = Field(default_factory=dict)
    """What evaluation jobs ask for instead, such as `nodes: 2`. By default they get this profile on one node."""

    @property
    def num_ranks(self) -> int:
        return self.nodes * self.tasks_per_node

    def sbatch_options(self) -> dict[str, str | bool]:
        """The options for which submitit has no parameter. True is a flag, and False leaves the option out."""
        gpus = self.gpus_per_node and ":".join(filter(None, [self.gpu_type, str(self.gpus_per_node)]))
        options: dict[str, str | bool] = {"gpus-per-node": gpus or False, "exclusive": self.exclusive}
        options["requeue"] = self.requeue
        for name, value in self.additional_parameters.items():
            options[name.replace("_", "-")] = {"true": True, "false": False}.get((value or "true").lower(), value or "")
        refused = bool(options.get("no-requeue")) or not options["requeue"]
        return options | {"requeue": not refused, "no-requeue": refused}

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.executor == "local" and self.nodes > 1:
            raise ValueError("executor=local has only one node")
        if 0 < self.gpus_per_node < self.tasks_per_node:
            raise ValueError(f"tasks_per_node={self.tasks_per_node} needs as many gpus_per_node")
        if self.gpu_type and not self.gpus_per_node:
            raise ValueError(f"gpu_type={self.gpu_type} needs gpus_per_node")
        options = self.sbatch_options()
        if self.tasks_per_node > 1 and options.get("gpus-per-task") and not options.get("gpu-bind"):
            raise ValueError("gpus-per-task hides the other GPUs from NCCL. Use gpus_per_node, or add `gpu-bind: none`")
        if self.signal_delay_s >= 60 * self.timeout_min:
            raise ValueError(f"signal_delay_s={self.signal_delay_s} uses up all of timeout_min={self.timeout_min}")
        return self

    def changed(self, **changes: Any) -> "Profile":
        return build(Profile, merge(self.model_dump(), changes))

    def for_evaluation(self) -> "Profile":
        return self.changed(**{"nodes": 1, **self.evaluation})

    def for_one_process(self) -> "Profile":
        return self.changed(nodes=1, tasks_per_node=1, gpus_per_node=min(1, self.gpus_per_node))
