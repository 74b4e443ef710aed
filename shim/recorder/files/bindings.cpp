#include "shim/recorder/files/bindings.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "comm/files/jpeg.h"
#include "comm/files/parts.h"
#include "shim/recorder/device/host_copy.h"
#include "shim/recorder/device/mapped_files.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/ops/record_op.h"

namespace meshwright {

namespace {

namespace py = pybind11;

using FilePtr = std::shared_ptr<UserFile>;
// A file, an offset in it, and a region as in a wire::Part.
using PartInFile = std::tuple<FilePtr, int64_t, std::vector<int64_t>>;

const py::call_guard<py::gil_scoped_release> kWithoutGil;

// `like` gives the shape and the stored type.
std::optional<at::Tensor> load_parts(const at::Tensor& like, at::ScalarType dtype,
                                     const std::vector<PartInFile>& parts) {
  const auto stored = std::make_shared<Stored>(Stored{{dtype_of(like.scalar_type()), like.sizes().vec()}});
  for (const auto& [file, offset, region] : parts)
    stored->parts.push_back({unflatten(region, stored->type.shape), file, offset});
  const ValuePtr value = Recorder::get().load(dtype_of(dtype), stored);
  return value ? std::optional(tensor_of(value)) : std::nullopt;
}

bool is_in_script(const at::Tensor& tensor) { return prepare_to_read(tensor).value()->upload.has_value(); }

// A tensor whose storage's value has its very shape, which a view's has not.
at::Tensor as_value(const at::Tensor& tensor) {
  if (has_geometry(tensor, *prepare_to_read(tensor).base())) return tensor;
  const at::Tensor copy = tensor.new_empty(tensor.sizes());
  record_copy(copy, tensor, /*may_share=*/false);
  return copy;
}

std::shared_ptr<CheckpointWriter> begin_save(const std::string& folder, std::string stem, uint32_t mode,
                                             int64_t shard_bytes, std::vector<std::string> keys,
                                             const std::vector<at::Tensor>& tensors) {
  std::vector<const Cell*> cells;
  for (const at::Tensor& tensor : tensors) cells.push_back(&cell_of(tensor));
  return Recorder::get().save({folder, std::move(stem), mode, shard_bytes, std::move(keys)}, cells);
}

Session& job_session() {
  Session* session = Recorder::get().find_session();
  require(session != nullptr, "another process is already using this job's device");
  return *session;
}

// `like` gives the shape and the type.
StoredPtr tensor_in_batch(const LoaderLinks::Batch& batch, int64_t offset, const at::Tensor& like) {
  Stored::Part part{.region = whole_region(like.sizes().vec()), .copies = batch.copies};
  for (Stored::Copy& copy : part.copies) copy.offset = offset;
  const TensorType type{static_cast<DType>(like.scalar_type()), like.sizes().vec()};
  return std::make_shared<Stored>(Stored{.type = type, .parts = {std::move(part)}, .lease = batch.lease});
}

at::Tensor scatter_batch(const LoaderLinks::Batch& batch, int64_t offset, const at::Tensor& like) {
  const auto value = std::make_shared<Value>(intern(geometry_of(like)));
  value->upload = {{}, tensor_in_batch(batch, offset, like)};
  return tensor_of(value);
}

void fetch_batch(const LoaderLinks::Batch& batch, int64_t offset, const at::Tensor& dense) {
  job_session().fetch_batch(*tensor_in_batch(batch, offset, dense),
                            {static_cast<std::byte*>(dense.data_ptr()), dense.nbytes()});
}

// None if the workers cannot take them. With 0 channels each image keeps its own.
std::vector<at::Tensor> decode_jpegs(const std::vector<at::Tensor>& files, int64_t channels) {
  std::vector<std::pair<Shape, Blob>> images;
  for (const at::Tensor& file : files) {
    Blob bytes = copy_from_host(file, at::kByte);
    try {
      images.emplace_back(jpeg_shape(bytes.bytes), bytes);
    } catch (const Error& error) {
      fail("image ", images.size(), " cannot be decoded: ", error.what());
    }
    if (channels > 0) images.back().first[0] = channels;
  }
  std::vector<at::Tensor> tensors;
  for (const ValuePtr& value : Recorder::get().decode(images)) tensors.push_back(tensor_of(value));
  return tensors;
}

void define_checkpoints(py::module_& module) {
  py::class_<UserFile, FilePtr>(module, "UserFile").def(py::init([](const std::string& path) {
    return std::make_shared<UserFile>(path);
  }));
  py::class_<CheckpointWriter, std::shared_ptr<CheckpointWriter>>(module, "CheckpointWriter")
      .def(
          "finish", [](CheckpointWriter& writer) { return writer.finish(kTick); }, kWithoutGil);
  module.def("load_parts", load_parts, kWithoutGil);
  module.def(
      "digest_files",
      [](const std::vector<FilePtr>& files) {
        return Recorder::get().digest({files.begin(), files.end()});
      },
      kWithoutGil);
  module.def("as_value", as_value, kWithoutGil);
  module.def("is_in_script", is_in_script, kWithoutGil);
  module.def("begin_save", begin_save, kWithoutGil);
}

void define_loaders(py::module_& module) {
  py::class_<LoaderLinks::Batch>(module, "Batch").def("scatter", scatter_batch).def("fetch", fetch_batch, kWithoutGil);
  py::class_<LoaderLinks>(module, "LoaderLinks")
      .def("open", &LoaderLinks::open)
      .def("close", &LoaderLinks::close)
      .def("bell", &LoaderLinks::bell)
      .def("send",
           [](LoaderLinks& links, int64_t link, std::string_view data) {
             const std::span bytes = std::as_bytes(std::span(data));
             links.send(link, Blob::of({bytes.begin(), bytes.end()}));
           })
      .def("receive", [](LoaderLinks& links) {
        LoaderLinks::News news = links.receive().value();
        const py::bytes data(reinterpret_cast<const char*>(news.data.bytes.data()), news.data.bytes.size());
        return std::tuple(news.link, data, std::move(news.batch), static_cast<int>(news.ending),
                          py::bytes(news.reason));
      });
  module.def(
      "loader_links",
      []() -> LoaderLinks* {
        Session* session = Recorder::get().find_session();
        return session == nullptr ? nullptr : &session->loaders();
      },
      py::return_value_policy::reference, kWithoutGil);
  module.def("loads_on_nodes", [] { return Recorder::get().settings().loads_on_nodes; });
}

}  // namespace

void define_files(py::module_& module) {
  define_checkpoints(module);
  define_loaders(module);
  module.def("computes", [] { return Recorder::get().computes(); });
  module.def("note_mapping",
             [](const c10::Storage& whole, std::string path, uint64_t inode, int64_t bytes, int64_t time) {
               wire::FileIdentityT identity;
               identity.path = std::move(path);
               identity.inode = inode;
               identity.bytes = bytes;
               identity.modified = time;
               note_mapping(whole, std::move(identity));
             });
  module.def("begin_borrowing", begin_borrowing);
  module.def("end_borrowing", end_borrowing, kWithoutGil);
  module.def("decode_jpegs", decode_jpegs, kWithoutGil);
}

}  // namespace meshwright
