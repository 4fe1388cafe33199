"""Gaussian splatting: fits Gaussians to posed images."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from cuda_ops import Adam, Rendering, Splats, Training, photometric_loss, rasterize
from cuda_ops.runtime.overhead import run_backward
from pointlight.callbacks import lightning_internals
from pointlight.errors import InputError
from pointlight.metrics.images import average_image_metrics, compute_image_metrics
from pointlight.models.splatting import GaussianModel
from pointlight.models.splatting.corrections import AppearanceCorrection, ExposureCorrection, PoseCorrection
from pointlight.models.splatting.geometry_losses import GeometryLoss
from pointlight.models.splatting.population import PixelMapFunction
from pointlight.models.splatting.rendering import choose_training_near_plane, make_viewpoint
from pointlight.models.splatting.schedule import DEFAULT_MAX_STEPS, Steps, check_steps, resolve_steps
from pointlight.seeding import seeded_generator
from pointlight.structures import Camera, Gaussians, View
from pointlight.tasks import splatting_hooks, splatting_parameters
from pointlight.tasks.loss_monitor import LossMonitor, is_logging_step
from pointlight.tasks.splatting_initialization import (
    MIN_SPARSE_POINTS,
    choose_initial_points,
    find_unused_point_settings,
    load_initial_gaussians,
    load_initial_state,
)
from pointlight.tasks.task import Task

BACKGROUNDS = ("auto", "black", "white", "random")
# `functional_call` swaps the module's parameters in place: overlapping calls would leave them detached.
_RENDER_LOCK = threading.RLock()


class Splatting(Task):
    """Takes one optimizer step for each view of a batch, so `global_step` counts views.

    A step lasts about as long as Lightning's overhead for a batch, so a batch holds several views. The hooks
    `on_view_start(trainer, task)` and `on_view_end(trainer, task)` of callbacks run at every step without
    that overhead. If a callback or a subclass has one of Lightning's batch or gradient hooks, each view
    becomes a batch of its own.

    A setting of type `Steps` may be a fraction of the run, so that it scales with `trainer.max_steps`.

    Args:
        model: takes `extent`.
        rates: Adam's learning rate for each of the model's parameters, `exposures` and `poses`. A pair decays
            log-linearly over `decay_steps`. The learning rate of `means` is in scene extents, and that
            of `exposures` is divided by the square root of the number of training views.
        cooldown_steps: over this many of the last `decay_steps`, every learning rate also decays linearly to
            zero.
        sh_every: the number of steps between two degrees of spherical harmonics.
        betas: Adam's.
        sparse_adam: updates only the values that have a gradient in a step's view, which is faster.
        ssim_weight: the loss is `ssim_weight * (1 - SSIM) + (1 - ssim_weight) * L1`.
        background: `black`, `white`, `random` (evaluated on black), or `auto`: random for images with alpha,
            which makes the Gaussians transparent where the images are, and otherwise black.
        depth_weight: the weight of the L1 loss against the views' `depth` maps.
        depth_mode: `metric` compares depths in scene extents. `relative` and `relative_inverse` are for
            depth and for inverse depth that is known up to a scale and a shift in each image.
        normal_weight: the weight of 1 - cosine against the views' `normal` maps.
        normal_consistency_weight: the weight of 1 - cosine between the rendered normals and those of the
            rendered depth.
        random_points: the initial number of Gaussians of a scene without sparse points. They are triangulated
            from the images, or random if the images have alpha or too few matches.
        triangulated_points_per_pixel: if given, up to this many points for each pixel of one image are
            triangulated, and added to any sparse points. 0 never triangulates.
        exposure, refine_poses: learn a color transform, or a pose correction, for each training image.
        appearance: `exposure` with vignetting. It also predicts the correction of a held-out view, which is
            scored as `psnr_corrected` and so on.
        fuse_backward: take Adam's step inside the backward pass, unless a gradient hook or gradient clipping
            needs `.grad`.
        lpips: an additional test metric.
    """

    background: Tensor
    single_device = True
    default_precision = "32-true"
    initialization_settings = ("random_points", "triangulated_points_per_pixel")

    def __init__(
        self,
        *,
        info: Mapping[str, Any],
        model: Callable[..., GaussianModel],
        rates: Mapping[str, float | Sequence[float]],
        decay_steps: Steps = 1.0,
        cooldown_steps: Steps = 0,
        sh_every: Steps = 1 / 30,
        betas: Sequence[float] = (0.9, 0.999),
        sparse_adam: bool = False,
        ssim_weight: float = 0.2,
        background: str = "auto",
        depth_weight: float = 0.0,
        depth_mode: str = "metric",
        normal_weight: float = 0.0,
        normal_consistency_weight: float = 0.0,
        random_points: int = 100_000,
        triangulated_points_per_pixel: float | None = None,
        exposure: bool = False,
        appearance: bool = False,
        refine_poses: bool = False,
        fuse_backward: bool = True,
        lpips: nn.Module | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if background not in BACKGROUNDS:
            raise InputError(f"task.background must be one of {', '.join(BACKGROUNDS)}, not {background!r}")
        check_steps({"task.decay_steps": decay_steps, "task.sh_every": sh_every})
        check_steps({"task.cooldown_steps": cooldown_steps}, allow_zero=True)
        for name, value, minimum in (
            ("random_points", random_points, MIN_SPARSE_POINTS),
            ("triangulated_points_per_pixel", triangulated_points_per_pixel or 0, 0),
        ):
            if value < minimum:
                raise InputError(f"task.{name} must be at least {minimum}, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise InputError(f"task.betas must be two numbers in [0, 1), not {betas}")
        if not 0 <= ssim_weight <= 1:
            raise InputError(f"task.ssim_weight must be from 0 to 1, not {ssim_weight}")
        self.automatic_optimization = False
        self.info = info
        self.seed = seed
        self.random_points = random_points
        self.triangulated_points_per_pixel = triangulated_points_per_pixel
        self.max_steps = DEFAULT_MAX_STEPS
        self.decay_steps = decay_steps
        self.cooldown_steps = cooldown_steps
        self.sh_every = sh_every
        self.betas = (betas[0], betas[1])
        self.sparse_adam = sparse_adam
        self.ssim_weight = ssim_weight
        self.geometry_loss = GeometryLoss(
            info["extent"], depth_weight, depth_mode, normal_weight, normal_consistency_weight
        )
        self._geometry_options = self.geometry_loss.render_options
        self._is_geometry_loss_used = False
        self._training_view: View | None = None
        self._training_background = torch.zeros(3)
        self._tracks_pixel_statistics = False
        self._compute_pixel_map: PixelMapFunction | None = None
        self._has_pixel_map = False
        self.rates = {name: _parse_learning_rate(name, rate) for name, rate in rates.items()}
        self.fuse_backward = fuse_backward
        self.model = model(extent=info["extent"])
        self.exposures = ExposureCorrection(info["train_views"]) if exposure else None
        if appearance:
            self.exposures = AppearanceCorrection(info["train_views"], info["extent"])
        self.poses = PoseCorrection(info["train_views"], info["extent"]) if refine_poses else None
        self.random_background = background == "random" or (background == "auto" and info["has_alpha"])
        self.register_buffer("background", torch.full((3,), float(background == "white")), persistent=False)
        self._unregistered_modules = {"lpips": lpips}  # a submodule's weights would enter every checkpoint
        self._needs_gradients = True
        self._has_single_view_batches = False
        self._parameter_hooks = splatting_hooks.ParameterHooks()
        self._learning_rate_step: int | None = None
        self._loss_monitor = LossMonitor()
        self._view_metrics: list[dict[str, float]] = []

    @property
    def gaussians(self) -> Gaussians:
        """A detached copy of the scene."""
        return self.model.to_gaussians()

    @property
    def near(self) -> float:
        return self.model.near

    def __call__(self, view: View | Camera, *arguments: Any, **options: Any) -> Rendering:
        """Calls `forward`. A bare camera has the time of the view in training, and otherwise time 0."""
        training_view = self._training_view
        if isinstance(view, Camera):
            view = View.from_camera(view, 0.0 if training_view is None else training_view.time)
        training = options.get("training")
        target_view = training_view if view.index < 0 else view
        if (
            self._compute_pixel_map is None
            or training is None
            or target_view is None
            or target_view.image.shape[1:] != view.image.shape[1:]
        ):
            return super().__call__(view, *arguments, **options)
        # The backward pass reads the map, so it can be filled in after rendering.
        pixel_map = view.image.new_empty(view.image.shape[1:], dtype=torch.float32)
        options["training"] = training._replace(pixel_map=pixel_map)
        rendering = super().__call__(view, *arguments, **options)
        with torch.no_grad():
            images = self._prepare_images(rendering.color, target_view, self._training_background)
            pixel_map.copy_(self._compute_pixel_map(*images))
        vars(self)["_has_pixel_map"] = True
        return rendering

    def render(
        self, view: View | Camera, *, background: Tensor | Sequence[float] | None = None, **options: Any
    ) -> Rendering:
        """Calls `forward` with detached parameters, for a view or a camera on any device."""
        device = self.model.means.device
        if background is not None:
            background = torch.as_tensor(background, dtype=torch.float32, device=device)
        if options.get("scale_modifier") == 1:  # an override of `forward` need not take this option
            del options["scale_modifier"]
        with _RENDER_LOCK:
            parameters = {name: parameter.detach() for name, parameter in self.named_parameters()}
            return torch.func.functional_call(self, parameters, (view.to(device), background), options)

    def make_splats(self, view: View) -> Splats:
        """Returns the Gaussians to rasterize for `view`. Override it to deform them or to add `features`."""
        return self.model.to_splats()

    def forward(
        self,
        view: View,
        background: Tensor | None = None,
        *,
        colors: Tensor | None = None,
        scale_modifier: float | None = None,
        near: float | None = None,
        sh_degree: int | None = None,
        **options: Any,
    ) -> Rendering:
        """Rasterizes `make_splats(view)` differentiably. Training, scores, previews and viewers call this.

        The named options are those of `models.splatting.render`, and `options` those of `cuda_ops.rasterize`.
        """
        splats = self.make_splats(view)
        if colors is not None:
            splats = splats._replace(sh_dc=None, sh=None, sh_degree=None, colors=colors)
        elif background is None:
            background = self.background
        if scale_modifier is not None:
            splats = splats._replace(scale_modifier=scale_modifier)
        if sh_degree is not None:
            splats = splats._replace(sh_degree=sh_degree)
        viewpoint = make_viewpoint(view.camera, self.near if near is None else near)
        return rasterize(splats, viewpoint, background=background, **options)

    def loss(self, view: View, background: Tensor, training: Training) -> Tensor:
        """Renders a training view with its pose correction, and returns the scalar to minimize."""
        if self.poses is not None:
            view = replace(view, camera=self.camera_of(view))
        rendering = self(view, background, training=training, **self._geometry_options)
        return self.compute_rendering_loss(rendering, view, background)

    def compute_rendering_loss(self, rendering: Rendering, view: View, background: Tensor) -> Tensor:
        """Returns `image_loss` plus the depth and normal terms. Override it to add terms in plain PyTorch."""
        loss = self.image_loss(rendering.color, view, background)
        if not self._geometry_options:
            return loss
        vars(self)["_is_geometry_loss_used"] = True
        return loss + self.geometry_loss(rendering, view)

    def camera_of(self, view: View) -> Camera:
        """Returns a training view's camera, with its pose correction."""
        return view.camera if self.poses is None else self.poses(view.camera, view.index)

    def image_loss(self, color: Tensor, view: View, background: Tensor) -> Tensor:
        """Returns the L1 and SSIM loss against a training view, with its exposure, alpha and mask."""
        color, target = self._prepare_images(color, view, background)
        return photometric_loss(color, target, self.ssim_weight, clamp=True)

    def correct_appearance(self, color: Tensor, view: View) -> Tensor:
        """Returns `color` with a training view's learned vignetting and exposure, if the task has them."""
        if isinstance(self.exposures, AppearanceCorrection):
            color = self.exposures.apply_vignetting(color, view.camera)
        return color if self.exposures is None else self.exposures(color, view.index)

    def _prepare_images(self, color: Tensor, view: View, background: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the corrected `color` and its target, both black where the view is masked."""
        color = self.correct_appearance(color, view)
        target = view.image if view.image.shape[0] == 3 else view.composite_over(background)
        if view.mask is not None:
            color = color * view.mask
            target = target * view.mask
        return color, target

    def track_pixel_statistics(self, compute_map: PixelMapFunction | None) -> None:
        """Adds the next step's renderings to `model.pixel_statistics`. `Densification` calls this."""
        vars(self).update(_tracks_pixel_statistics=True, _compute_pixel_map=compute_map, _has_pixel_map=False)

    def configure_callbacks(self) -> list[Callback]:
        # This is the only hook before the Trainer's configuration check, which rejects gradient_clip_val
        # under manual optimization. `setup` restores the value, and `_take_optimizer_step` applies it.
        if self.trainer.state.fn == "fit":
            splatting_hooks.check_trainer_settings(self.trainer)
            splatting_hooks.override_trainer_setting(self.trainer, "gradient_clip_val", None)
        return []

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        if trainer.world_size > 1:
            raise InputError("splatting runs on one device; set trainer.devices=1")
        if stage != "fit":
            return
        splatting_hooks.restore_trainer_settings(self.trainer)
        self.max_steps = trainer.max_steps if trainer.max_steps > 0 else DEFAULT_MAX_STEPS
        splatting_hooks.check_trainer_settings(trainer)  # a subclass may override `configure_callbacks`
        self._parameter_hooks.synchronize_with(self.model)
        if isinstance(self.exposures, AppearanceCorrection):
            self.exposures.set_cameras(trainer.datamodule.train_cameras)
        if self.model.count == 0:
            self._initialize_gaussians(trainer.datamodule, trainer.strategy.root_device)
        elif self.model.near == 0:  # the Gaussians come from a splat file that names none
            positions = torch.stack([camera.position for camera in trainer.datamodule.train_cameras])
            self.model.near = choose_training_near_plane(self.model.means, positions.to(self.model.means))
        self._check_supervision_maps(trainer.datamodule)
        self._needs_gradients = splatting_hooks.needs_gradients(trainer)
        # `self.log` writes once per batch, so gradient hooks need single-view batches too.
        self._has_single_view_batches = self._needs_gradients or splatting_hooks.needs_single_step_batches(
            trainer
        )
        if self._has_single_view_batches:
            splatting_hooks.split_train_batches(trainer)

    def teardown(self, stage: str) -> None:
        splatting_hooks.restore_trainer_settings(self.trainer)

    def _check_supervision_maps(self, data: Any) -> None:
        for name in ("depth", "normal"):
            is_enabled = f"{name}_weight" in self.geometry_loss.enabled_weights
            if is_enabled and not any(name in frame.map_loaders for frame in data.splits["train"]):
                raise InputError(
                    f"task.{name}_weight has no effect: no training view has a {name} map. "
                    f"Load them with data.extra_maps=[{name}]"
                )

    def _initialize_gaussians(self, data: Any, device: torch.device) -> None:
        points, colors = choose_initial_points(
            data,
            self.info,
            random_points=self.random_points,
            triangulated_points_per_pixel=self.triangulated_points_per_pixel,
            seed=self.seed,
            device=device,
        )
        self.model.initialize(points, colors, torch.stack([camera.position for camera in data.train_cameras]))

    def load_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Loads another run's Gaussians and added modules, without its per-image exposures and poses."""
        load_initial_state(self, self.model, state_dict)

    def load_gaussians(self, gaussians: Gaussians) -> None:
        """Makes `gaussians` the start of training. Their extra fields fill the registered parameters."""
        load_initial_gaussians(self.model, gaussians)

    def _group_parameters(self) -> dict[str, list[nn.Parameter]]:
        """Returns the parameters by their key in `rates`: the model's attribute names, then the task's."""
        groups: dict[str, list[nn.Parameter]] = {}
        for owner in (self.model, self):
            for name, parameter in owner.named_parameters(recurse=False):
                groups.setdefault(name, []).append(parameter)
            for name, module in owner.named_children():
                if module is not self.model:
                    groups.setdefault(name, []).extend(module.parameters())
        return {name: parameters for name, parameters in groups.items() if parameters}

    def find_unused_settings(self) -> list[str]:
        """Returns the `rates` without parameters, such as `rates.poses` without `refine_poses`."""
        groups = self._group_parameters()
        return [f"rates.{name}" for name in self.rates if name not in groups]

    def find_unused_initialization_settings(self, data: Any) -> dict[str, str]:
        """Returns the reason for each of `initialization_settings` that a new run on `data` does not read."""
        return find_unused_point_settings(data, self.info, self.triangulated_points_per_pixel)

    def configure_optimizers(self) -> Adam:
        # The names are checked here, because subclasses and callbacks add parameters after `__init__`.
        splatting_parameters.check_gaussian_tensors_are_registered(self, self.model)
        groups = self._group_parameters()
        for name in self.rates:
            is_disabled_module = getattr(self, name, True) is None  # as `poses` without `refine_poses`
            if name not in groups and not is_disabled_module:
                raise InputError(f"task.rates.{name} matches no parameter; the names are {', '.join(groups)}")
        if missing_names := [name for name in groups if name not in self.rates]:
            raise InputError(f"task.rates has no learning rate for {', '.join(missing_names)}")
        named_groups = [{"name": name, "params": parameters} for name, parameters in groups.items()]
        return Adam(named_groups, betas=self.betas, eps=1e-15, sparse=self.sparse_adam)

    def on_train_start(self) -> None:
        trainer: Any = self.trainer
        splatting_parameters.check_parameters_are_optimized(self, trainer.optimizers[0])
        self._parameter_hooks.synchronize_with(self.model)
        for group in trainer.optimizers[0].param_groups:  # a checkpoint has replaced these
            group.update(betas=self.betas, sparse=self.sparse_adam)
        self._set_learning_rates(trainer.optimizers[0], trainer.global_step + 1)
        # The checkpoint may have counted batches of another size, and validation follows that count.
        if views_per_batch := splatting_hooks.get_views_per_batch(trainer):
            batch_size = 1 if self._has_single_view_batches else views_per_batch
            lightning_internals.set_train_batch_count(trainer, trainer.global_step // batch_size)

    def on_train_end(self) -> None:
        splatting_parameters.warn_about_untrained_parameters(self.trainer.optimizers[0])

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        step = trainer.global_step
        # Callbacks read or change the next step's learning rates in `on_train_batch_start`.
        self._set_learning_rates(trainer.optimizers[0], step + 1)
        is_last_split_batch = self._has_single_view_batches and step == trainer.max_steps
        if is_last_split_batch and (views_per_batch := splatting_hooks.get_views_per_batch(trainer)):
            # Without the split, a short last batch would count as a whole one towards the next validation.
            padded_count = math.ceil(step / views_per_batch) * views_per_batch
            lightning_internals.set_train_batch_count(trainer, padded_count)

    def training_step(self, batch: Sequence[View], batch_idx: int) -> Tensor:
        trainer: Any = self.trainer
        optimizer = trainer.optimizers[0]
        model = self.model
        start_hooks = _collect_callback_hooks(trainer, "on_view_start")
        end_hooks = _collect_callback_hooks(trainer, "on_view_end")
        can_fuse = self.fuse_backward and not self._needs_gradients
        completed_steps = trainer.global_step
        sh_every = resolve_steps(self.sh_every, self.max_steps)
        views = batch if trainer.max_steps < 0 else batch[: trainer.max_steps - completed_steps]
        # Dispatching each backward pass to autograd's worker thread would leave the device idle.
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self.device.type, enabled=False),
        ):
            for step, view in enumerate(views, completed_steps + 1):
                if step != self._learning_rate_step:
                    self._set_learning_rates(optimizer, step)
                if (degree := min(step // sh_every, model.sh_degree)) > model.active_degree:
                    model.active_degree = degree
                for hook in start_hooks:
                    hook(trainer, self)
                has_tensor_hooks = self._parameter_hooks.synchronize_with(model)
                loss = self._compute_step_loss(
                    view, step, optimizer if can_fuse and not has_tensor_hooks else None
                )
                if self._geometry_options and not self._is_geometry_loss_used:
                    raise InputError(
                        f"task.{self.geometry_loss.enabled_weights[0]} has no effect: {type(self).__name__} "
                        "overrides `loss` or `compute_rendering_loss` without calling `super()`"
                    )
                self._take_optimizer_step(trainer, optimizer, loss)
                loss = loss.detach()  # releases the graph before densification allocates
                self._loss_monitor.append(step, loss)
                if is_logging_step(trainer, step):
                    self._log_training_metrics(trainer)
                for hook in end_hooks:
                    hook(trainer, self)
        return loss

    def _compute_step_loss(self, view: View, step: int, fused_optimizer: Adam | None) -> Tensor:
        model = self.model
        pixel_statistics = model.pixel_statistics if self._tracks_pixel_statistics else None
        training = Training(None, model.statistics, fused_optimizer, None, pixel_statistics)
        background = self._sample_background(step)
        attributes = vars(self)  # bypasses the slow `nn.Module.__setattr__`
        attributes.update(_training_view=view, _training_background=background)
        loss = self.loss(view, background, training)
        if self._compute_pixel_map is not None and not self._has_pixel_map:
            raise InputError(
                f"the strategy needs a pixel map, but {type(self).__name__}.loss rendered no image of the "
                "size of its View. Call `self(view, background, training=training)` with a View whose image "
                "is the target, or select strategy=clone_and_split or strategy=mcmc"
            )
        attributes.update(_training_view=None, _tracks_pixel_statistics=False, _compute_pixel_map=None)
        return loss

    def _take_optimizer_step(self, trainer: Any, optimizer: Adam, loss: Tensor) -> None:
        if self._needs_gradients:  # the hooks run in the order of Lightning's automatic optimization
            self.manual_backward(loss)
            lightning_internals.call_hook(trainer, "on_before_optimizer_step", optimizer)
            self.configure_gradient_clipping(
                optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            )
        else:  # calling the empty hooks would take a quarter of the host time
            run_backward(loss)
        optimizer.step()
        lightning_internals.increment_global_step(trainer)
        if self._needs_gradients:
            lightning_internals.call_hook(trainer, "on_before_zero_grad", optimizer)
        optimizer.zero_grad()

    def _set_learning_rates(self, optimizer: Any, step: int) -> None:
        decay_steps = resolve_steps(self.decay_steps, self.max_steps)
        cooldown_steps = resolve_steps(self.cooldown_steps, self.max_steps)
        progress = min(step / decay_steps, 1)
        cooldown = min(max(decay_steps - step, 1) / cooldown_steps, 1) if cooldown_steps else 1
        # Adam moves a parameter that has a gradient at every nth step by sqrt(n) learning rates each time.
        units = {"means": self.info["extent"], "exposures": self.info["train_views"] ** -0.5}
        for group in optimizer.param_groups:
            initial_rate, final_rate = self.rates[group["name"]]
            unit = units.get(group["name"], 1)
            group["lr"] = cooldown * unit * initial_rate ** (1 - progress) * final_rate**progress
        vars(self)["_learning_rate_step"] = step  # bypasses the slow `nn.Module.__setattr__`

    def _sample_background(self, step: int) -> Tensor:
        if not self.random_background:
            return self.background
        generator = seeded_generator(self.seed, "background", step, device=self.device)
        return torch.rand(3, generator=generator, device=self.device)

    def _log_training_metrics(self, trainer: Any) -> None:
        loss = self._loss_monitor.pop_mean()
        metrics = {"train/loss": loss, "train/gaussians": self.model.count}
        trainer.progress_bar_metrics.update({"loss": loss, "gaussians": f"{self.model.count:,}"})
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        if trainer.log_every_n_steps:
            self.report(metrics)

    def report(self, metrics: Mapping[str, float]) -> None:
        """Writes to the loggers at `global_step`. `self.log` writes once per batch, and costs half a step."""
        for logger in self.loggers:
            logger.log_metrics(dict(metrics), step=self.global_step)

    @torch.no_grad()
    def score(self, view: View) -> dict[str, float]:
        """Returns the metrics of a held-out view."""
        lpips = self._unregistered_modules["lpips"]
        lpips = None if lpips is None else lpips.to(self.device)
        color = self(view).color
        metrics = compute_image_metrics(color, view, self.background, lpips)
        if isinstance(self.exposures, AppearanceCorrection):
            color = self.exposures.correct_held_out(color, view.camera)
            corrected_metrics = compute_image_metrics(color, view, self.background, lpips)
            metrics |= {f"{name}_corrected": value for name, value in corrected_metrics.items()}
        return metrics

    def test_step(self, view: View, batch_idx: int) -> None:
        self._view_metrics.append(self.score(view))

    validation_step = test_step

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation_metrics("test")

    def _log_evaluation_metrics(self, split: str) -> None:
        metrics = average_scores(split, self._view_metrics)
        self._view_metrics.clear()
        self.log_dict(metrics, logger=False)
        self.report(metrics)


def extract_model_state(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `GaussianModel`'s part of a task's `state_dict`."""
    return {
        name.removeprefix("model."): value for name, value in state_dict.items() if name.startswith("model.")
    }


def average_scores(split: str, scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns each metric's mean over the views, as `<split>/<metric>`."""
    return {f"{split}/{name}": mean for name, mean in average_image_metrics(scores).items()}


def _collect_callback_hooks(trainer: Any, name: str) -> list[Callable[..., None]]:
    return [getattr(callback, name) for callback in trainer.callbacks if hasattr(callback, name)]


def _parse_learning_rate(name: str, rate: float | Sequence[float]) -> tuple[float, float]:
    """Returns the initial and the final learning rate."""
    values = list(rate) if isinstance(rate, Sequence) else [rate]
    if len(values) not in (1, 2) or not all(
        isinstance(value, int | float) and value >= 0 for value in values
    ):
        raise InputError(
            f"task.rates.{name} must be a learning rate or [initial, final], each at least 0, not {rate!r}"
        )
    return values[0], values[-1]
