"""The loss on a predicted surface, shared by the training of shapes and of vehicles."""

from torch import Tensor, nn

from usip_core.completion import losses
from usip_core.completion.decoder import Pyramid
from usip_core.completion.discriminator import Discriminator
from usip_core.training.loop import TrainingRun, TrainingTask
from usip_core.training.recipes import CompletionRecipe


class CompletionTask(TrainingTask):
    def __init__(self, network: nn.Module, recipe: CompletionRecipe, run: TrainingRun) -> None:
        super().__init__(network, recipe.model, recipe, run)
        self.recipe = recipe
        settings = recipe.discriminator_width, recipe.discriminator_attention
        self.discriminator = Discriminator(*settings) if recipe.adversarial_weight else None

    def compute_surface_loss(self, predicted: Pyramid, target: Tensor) -> Tensor:
        """Return the scalar loss against (B, N, 3) `target`; also train the discriminator."""
        recipe, discriminator = self.recipe, self.discriminator
        pyramid_weight = losses.get_pyramid_weight(self.progress)
        loss = losses.compute_pyramid_loss(predicted, target, pyramid_weight)
        if recipe.evenness_weight:
            repulsion = losses.compute_repulsion_loss(predicted.fine, target)
            loss = loss + recipe.evenness_weight * repulsion
        if discriminator is None or not self.training:
            return loss
        indices = losses.sample_permutation(target)[: recipe.judged_points]
        generated, real = predicted.fine[:, indices], target[:, indices]
        real_loss = losses.compute_adversarial_loss(discriminator(real), True)
        fake_loss = losses.compute_adversarial_loss(discriminator(generated.detach()), False)
        self.step_optimizers(real_loss + fake_loss, discriminator)
        generator_loss = losses.compute_adversarial_loss(discriminator(generated), True)
        return (1 - recipe.adversarial_weight) * loss + recipe.adversarial_weight * generator_loss
