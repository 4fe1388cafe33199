// Finds each pixel's median Gaussian: the one at which its transmittance falls to one half.
#include "cuda_ops/rasterizer/blend.h"
#include "cuda_ops/rasterizer/lists.h"

namespace cuda_ops::BACKEND {
namespace {

// A warp processes one patch, and stops when all of its pixels have a median.
struct MedianJob : BlendParams {
  static constexpr int CHUNK_SIZE = 1;
  static constexpr int BATCH_SIZE = 32;
  static constexpr int LANE_PIXELS = PATCH_PIXELS / LANES;
  struct Scratch {
    LocalEllipse ellipses[BATCH_SIZE];
    int32_t ids[BATCH_SIZE];  // -1 for an entry that does not overlap the patch
  };
  const uint32_t* entries;
  int32_t *median_ids, *front_pixel_counts;

  LANE_FUNCTION void operator()(int64_t patch_index, int, int lane, Scratch& scratch) const {
    const Patch patch(*this, patch_index);
    float pixel_transmittance[LANE_PIXELS];
    int32_t pixel_ids[LANE_PIXELS];
    for (int k = 0; k < LANE_PIXELS; ++k) {
      pixel_transmittance[k] = patch.get_pixel_index(*this, k * LANES + lane) < 0 ? 0 : 1;
      pixel_ids[k] = -1;
    }
    for (int start = 0, is_active = 1; start < patch.list_size && any_lane(is_active); start += BATCH_SIZE) {
      for (int j = lane; j < BATCH_SIZE; j += LANES) {
        const uint32_t entry = start + j < patch.list_size ? entries[patch.list_start + start + j] : 0;
        scratch.ids[j] = entry & patch.mask ? int32_t(entry >> PATCHES_PER_TILE) : -1;
        if (entry & patch.mask) scratch.ellipses[j] = LocalEllipse(ellipses[entry >> PATCHES_PER_TILE], patch);
      }
      sync_lanes();
      for (int j = 0; j < BATCH_SIZE; ++j) {
        const int32_t id = scratch.ids[j];
        if (id < 0) continue;
        const int front_count = add_gaussian(scratch.ellipses[j], id, lane, pixel_transmittance, pixel_ids);
        if (front_pixel_counts && front_count > 0) fetch_add(front_pixel_counts + id, front_count);
      }
      sync_lanes();
      is_active = 0;
      for (int k = 0; k < LANE_PIXELS; ++k) is_active |= pixel_transmittance[k] > 0.5f;
    }
    for (int k = 0; k < LANE_PIXELS; ++k) {
      const int64_t pixel = patch.get_pixel_index(*this, k * LANES + lane);
      if (pixel >= 0) median_ids[pixel] = pixel_ids[k];
    }
  }

  // Blends a Gaussian into a lane's pixels. Returns the number of those in which it lies in front of the median.
  LANE_FUNCTION int add_gaussian(const LocalEllipse ellipse, int32_t id, int lane, float* pixel_transmittance,
                                 int32_t* pixel_ids) const {
    int front_count = 0;
    for (int k = 0; k < LANE_PIXELS; ++k) {
      const int p = k * LANES + lane;
      const float log_alpha = ellipse.compute_log_alpha(p % PATCH_SIZE - PATCH_CENTER, p / PATCH_SIZE - PATCH_CENTER);
      const float before = pixel_transmittance[k];
      const float after = before * (1 - fast_exp2(log_alpha));
      const bool contributes = (log_alpha >= MIN_LOG_ALPHA) & (before > 0.5f);
      const bool is_median = contributes & (after <= 0.5f);
      pixel_transmittance[k] = contributes ? after : before;
      pixel_ids[k] = is_median ? id : pixel_ids[k];
      front_count += contributes & !is_median;
    }
    return front_count;
  }
};

}  // namespace

// Writes the row of each pixel's median Gaussian, or -1, to `median_ids`. Unless `front_pixel_counts` is null, adds to it
// the number of pixels in which each Gaussian is blended in front of the median.
void splat_find_medians(Context context, int width, int height, const float* ellipses, const int32_t* starts,
                        const uint32_t* entries, int32_t* median_ids, int32_t* front_pixel_counts) {
  MedianJob job{{{width, height}}, entries, median_ids, front_pixel_counts};
  job.ellipses = reinterpret_cast<const Ellipse*>(ellipses);
  job.starts = starts;
  for_each_chunk(context, job.tile_count() * PATCHES_PER_TILE, job);
}
REGISTER_KERNEL(splat_find_medians);

}  // namespace cuda_ops::BACKEND
