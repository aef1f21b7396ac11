/* Fits a decay curve by gradient descent, with the gradient from JAX. Fails unless it finds the true curve. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "misfit_and_slope.h"

enum { count = 40 };

int main(void) {
  float points[count][2];
  for (int i = 0; i < count; ++i) {
    points[i][0] = 0.1f * (float)i;
    points[i][1] = 2.0f * expf(-0.7f * points[i][0]);
  }

  void* workspace = malloc(misfit_and_slope_workspace_bytes(count));
  float curve[2] = {1.0f, 1.0f}, misfit, slope[2];
  int status = 0;
  for (int step = 0; step < 500 && status == 0; ++step) {
    status = misfit_and_slope(curve, &points[0][0], &misfit, slope, count, workspace);
    for (int k = 0; k < 2; ++k) curve[k] -= 0.3f * slope[k];
  }
  free(workspace);
  if (status != 0) {
    fprintf(stderr, "%s\n", misfit_and_slope_message(status));
    return 2;
  }

  printf("height %.4f, rate %.4f, misfit %.1e\n", curve[0], curve[1], misfit);
  return fabsf(curve[0] - 2.0f) < 1e-3f && fabsf(curve[1] - 0.7f) < 1e-3f ? 0 : 1;
}
