#include "worker/serve.h"

int main() { return meshwright::serve(meshwright::open_cuda); }
