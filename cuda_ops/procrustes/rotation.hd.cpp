// The quaternion of the rotation R that maximizes trace(R^T M) is the leading eigenvector of a symmetric 4 x 4 matrix
// (Horn, 1987). A unit quaternion cannot represent a reflection, so no sign correction is needed.
#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {
namespace {

constexpr int kMaxSweeps = 12;

HD void apply_givens_rotation(double& first, double& second, double cosine, double sine) {
  const double previous_first = first;
  first = cosine * previous_first - sine * second;
  second = sine * previous_first + cosine * second;
}

// The Jacobi eigenvalue method: leaves the eigenvalues on the diagonal of `a`, and applies the same rotations to the
// columns of `eigenvectors`.
HD void diagonalize(double (&a)[4][4], double (&eigenvectors)[4][4]) {
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    bool rotated = false;
    for (int p = 0; p < 3; ++p) {
      for (int q = p + 1; q < 4; ++q) {
        if (fabs(a[p][q]) <= 1e-17) continue;
        const double cot = (a[q][q] - a[p][p]) / (2 * a[p][q]);
        const double tangent = copysign(1.0, cot) / (fabs(cot) + sqrt(cot * cot + 1));
        const double cosine = 1 / sqrt(tangent * tangent + 1);
        const double sine = tangent * cosine;
        for (int i = 0; i < 4; ++i) apply_givens_rotation(a[i][p], a[i][q], cosine, sine);
        for (int i = 0; i < 4; ++i) apply_givens_rotation(a[p][i], a[q][i], cosine, sine);
        for (int i = 0; i < 4; ++i) apply_givens_rotation(eigenvectors[i][p], eigenvectors[i][q], cosine, sine);
        a[p][q] = a[q][p] = 0;
        rotated = true;
      }
    }
    if (!rotated) return;
  }
}

// Copies `matrix`, scaled to a maximum magnitude of 1, and returns the divisor.
HD double load_scaled(const double* matrix, double (&m)[3][3]) {
  double max_magnitude = 1e-300;
  for (int i = 0; i < 9; ++i) max_magnitude = fmax(max_magnitude, fabs(matrix[i]));
  for (int i = 0; i < 9; ++i) m[i / 3][i % 3] = matrix[i] / max_magnitude;
  return max_magnitude;
}

HD void solve_rotation(const double* matrix, double* r) {
  double m[3][3];
  double a[4][4];
  double eigenvectors[4][4] = {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}};
  load_scaled(matrix, m);
  a[0][0] = m[0][0] + m[1][1] + m[2][2];
  for (int i = 0; i < 3; ++i) {
    const int j = (i + 1) % 3;
    const int k = (i + 2) % 3;
    a[0][i + 1] = a[i + 1][0] = m[k][j] - m[j][k];
    a[i + 1][j + 1] = a[j + 1][i + 1] = m[i][j] + m[j][i];
    a[i + 1][i + 1] = m[i][i] - m[j][j] - m[k][k];
  }
  diagonalize(a, eigenvectors);
  int max_index = 0;
  for (int i = 1; i < 4; ++i) max_index = a[i][i] > a[max_index][max_index] ? i : max_index;
  const double w = eigenvectors[0][max_index];
  const double v[3] = {eigenvectors[1][max_index], eigenvectors[2][max_index], eigenvectors[3][max_index]};
  for (int i = 0; i < 3; ++i) {
    const int j = (i + 1) % 3;
    const int k = (i + 2) % 3;
    r[4 * i] = 1 - 2 * (v[j] * v[j] + v[k] * v[k]);
    r[3 * i + j] = 2 * (v[i] * v[j] - w * v[k]);
    r[3 * j + i] = 2 * (v[i] * v[j] + w * v[k]);
  }
}

// With S = R^T M, which is symmetric, the gradient is R [u]x, where (trace(S) I - S) u = vee(R^T G - G^T R).
HD void solve_rotation_backward(const double* matrix, const double* r, const double* grad, double* grad_matrix) {
  double m[3][3];
  double s[3][3] = {};
  double g[3][3] = {};
  const double max_magnitude = load_scaled(matrix, m);
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < 3; ++j) {
      for (int k = 0; k < 3; ++k) {
        s[i][j] -= r[3 * k + i] * m[k][j];
        g[i][j] += r[3 * k + i] * grad[3 * k + j];
      }
    }
  }
  const double trace = -(s[0][0] + s[1][1] + s[2][2]);
  for (int i = 0; i < 3; ++i) s[i][i] += trace;
  double u[3] = {};
  double determinant = 0;
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < 3; ++j) {
      const int i1 = (i + 1) % 3;
      const int i2 = (i + 2) % 3;
      const int j1 = (j + 1) % 3;
      const int j2 = (j + 2) % 3;
      const double cofactor = s[i1][j1] * s[i2][j2] - s[i1][j2] * s[i2][j1];
      u[i] += cofactor * (g[j2][j1] - g[j1][j2]);
      if (i == 0) determinant += cofactor * s[0][j];
    }
  }
  // If the rotation is not unique, as for collinear points, the gradient is zero.
  const double factor = determinant > 1e-12 ? 1 / (determinant * max_magnitude) : 0;
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < 3; ++j) {
      const int j1 = (j + 1) % 3;
      const int j2 = (j + 2) % 3;
      grad_matrix[3 * i + j] = factor * (r[3 * i + j1] * u[j2] - r[3 * i + j2] * u[j1]);
    }
  }
}

}  // namespace

void nearest_rotation(Context context, const double* matrix, int64_t count, double* rotation) {
  for_each(context, count, LAMBDA(int64_t i) { solve_rotation(matrix + 9 * i, rotation + 9 * i); });
}
REGISTER_KERNEL(nearest_rotation);

void nearest_rotation_backward(Context context, const double* matrix, const double* rotation, const double* grad,
                               int64_t count, double* grad_matrix) {
  for_each(context, count, LAMBDA(int64_t i) {
    solve_rotation_backward(matrix + 9 * i, rotation + 9 * i, grad + 9 * i, grad_matrix + 9 * i);
  });
}
REGISTER_KERNEL(nearest_rotation_backward);

}  // namespace cuda_ops::BACKEND
