#include "shim/recorder/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include "shim/recorder/tape/capture.h"

namespace meshwright {
namespace {

// The finaliser of SplitMix64, a bijection.
uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

class MeshGenerator : public c10::GeneratorImpl {
 public:
  MeshGenerator() : GeneratorImpl({device_type(), 0}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return c10::DeviceType::PrivateUse1; }

  uint64_t next_key() { return scramble(scramble(state_.seed) + state_.offset++); }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  // Checkpoints store these 16 bytes, so their layout must not change.
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "This is not the state of a mesh generator, which has ", sizeof state_,
                " bytes and not ", state.numel(), ".");
    std::memcpy(&state_, state.data(), sizeof state_);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor state = at::empty({sizeof state_}, at::kByte);
    std::memcpy(state.data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  MeshGenerator* clone_impl() const override {
    auto* copy = new MeshGenerator();
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

at::Generator* default_slot() {
  static auto* const generator = new at::Generator();
  return generator;
}

}  // namespace

at::Generator new_generator() { return at::make_generator<MeshGenerator>(); }

const at::Generator& default_generator() { return *default_slot(); }

void set_default_generator(const at::Generator& generator) { *default_slot() = generator; }

int64_t next_random_key(const std::optional<at::Generator>& generator) {
  at::Generator source = generator && generator->defined() ? *generator : default_generator();
  const std::lock_guard lock(source.mutex());
  CaptureWriter* writer = CaptureWriter::current();
  require(writer == nullptr || source == default_generator(), "it draws from a generator of its own");
  const auto key =
      static_cast<int64_t>(source.device().is_cpu() ? source.get<at::CPUGeneratorImpl>()->random64()
                                                    : at::check_generator<MeshGenerator>(source)->next_key());
  if (writer != nullptr) writer->note_key(key);
  return key;
}

}  // namespace meshwright
