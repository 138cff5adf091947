// The format: the header's length as 8 little-endian bytes, a JSON header that gives each tensor's type,
// shape and byte range, then the tensors' bytes with no gap between them.
#include "wrapq/core/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <system_error>

#include "core/json_object.h"
#include "wrapq/core/files.h"
#include "wrapq/core/interruption.h"

namespace wrapq {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kLengthBytes = 8;
/// The limit of the format's own library.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr size_t kMaxStoredRank = 64;
constexpr const char* kMetadataKey = "__metadata__";

struct StoredType {
  const char* name;
  at::ScalarType dtype;
};

constexpr auto kStoredTypes = std::to_array<StoredType>({
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F32", at::kFloat},
    {"F64", at::kDouble},
    {"C64", at::kComplexFloat},
});

/// One tensor of the header. Its offsets count from the header's end.
struct StoredTensor {
  std::string name;
  at::ScalarType dtype;
  std::vector<int64_t> shape;
  int64_t begin;
  int64_t end;
};

std::shared_ptr<char> map_privately(const std::filesystem::path& path, uint64_t size) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Without MAP_NORESERVE, a writable mapping larger than memory is refused.
  void* bytes = descriptor < 0 ? MAP_FAILED
                               : ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                                        descriptor, 0);
  const int error = errno;
  if (descriptor >= 0) ::close(descriptor);
  if (bytes == MAP_FAILED)
    fail("cannot read '{}': {}.", path.string(), std::generic_category().message(error));
  return {static_cast<char*>(bytes), [size](char* start) { ::munmap(start, size); }};
}

std::string_view stored_header(std::string_view bytes, const std::string& file) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail("'{}' is a Git LFS pointer, not the tensors themselves. Run `git lfs pull` in its folder.", file);
  }
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    fail("'{}' is not a safetensors file: its header would have {} bytes, and the limit is {}.", file, length,
         kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail("'{}' is truncated: it has {} bytes, and its header alone needs {}. Download it again.", file,
         bytes.size(), kLengthBytes + length);
  }
  return bytes.substr(kLengthBytes, length);
}

std::vector<int64_t> stored_sizes(const nlohmann::json& entry, const char* key, const std::string& place) {
  const auto list = entry.value(key, nlohmann::json());
  const auto is_size = [](const nlohmann::json& n) {
    return n.is_number_unsigned() && n.get<int64_t>() >= 0;
  };
  if (!list.is_array() || list.size() > kMaxStoredRank || !std::all_of(list.begin(), list.end(), is_size)) {
    fail("{}: its {} must be a short list of sizes, not {}.", place, key, json_excerpt(list));
  }
  return list.get<std::vector<int64_t>>();
}

int64_t stored_bytes(const std::vector<int64_t>& shape, at::ScalarType dtype, const std::string& place) {
  auto bytes = static_cast<int64_t>(at::elementSize(dtype));
  // An empty tensor still has strides, so its other axes must not overflow either.
  for (const auto size : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      fail("{}: its shape {} is too large.", place, json_excerpt(shape));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

StoredTensor stored_tensor(const std::string& name, const nlohmann::json& entry, const std::string& file) {
  const auto place = fmt::format("tensor '{}' of '{}'", name, file);
  if (!entry.is_object()) fail("{} must be described by an object, not {}.", place, json_excerpt(entry));
  const auto dtype = entry.value("dtype", nlohmann::json());
  const auto* type =
      std::ranges::find_if(kStoredTypes, [&](const auto& known) { return dtype == known.name; });
  if (type == kStoredTypes.end()) fail("{}: its dtype {} is not supported.", place, json_excerpt(dtype));
  auto shape = stored_sizes(entry, "shape", place);
  const auto offsets = stored_sizes(entry, "data_offsets", place);
  const auto bytes = stored_bytes(shape, type->dtype, place);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    fail("{}: {} {} takes {} bytes, but its data_offsets are {}.", place, type->name, json_excerpt(shape),
         bytes, json_excerpt(offsets));
  }
  return {name, type->dtype, std::move(shape), offsets[0], offsets[1]};
}

std::map<std::string, std::string> stored_metadata(const nlohmann::json& entry, const std::string& file) {
  if (entry.is_null()) return {};
  const auto is_text = [](const nlohmann::json& value) { return value.is_string(); };
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_text)) {
    fail("the metadata of '{}' must map names to strings, not be {}.", file, json_excerpt(entry));
  }
  return entry.get<std::map<std::string, std::string>>();
}

/// Throws unless the tensors fill the `available` bytes exactly.
void check_stored_layout(std::vector<StoredTensor>& tensors, int64_t available, const std::string& file) {
  std::ranges::sort(tensors, {},
                    [](const StoredTensor& tensor) { return std::pair(tensor.begin, tensor.end); });
  int64_t end = 0;
  for (const auto& tensor : tensors) {
    if (tensor.begin != end) {
      fail("tensor '{}' of '{}' starts at offset {}, not {}: tensors may neither overlap nor leave gaps.",
           tensor.name, file, tensor.begin, end);
    }
    end = tensor.end;
  }
  if (end > available) {
    fail("'{}' is truncated: its tensors need {} bytes, and it holds {}. Download it again.", file, end,
         available);
  }
  if (end < available) {
    fail("'{}' has {} stray bytes after its last tensor. Download it again.", file, available - end);
  }
}

Tensor mapped_tensor(const StoredTensor& stored, char* data, const std::shared_ptr<char>& mapping) {
  char* start = data + stored.begin;
  if (reinterpret_cast<uintptr_t>(start) % at::elementSize(stored.dtype) == 0) {
    return at::from_blob(start, stored.shape, [mapping](void*) {}, at::TensorOptions(stored.dtype));
  }
  auto copy = at::empty(stored.shape, at::TensorOptions(stored.dtype));
  std::copy_n(start, copy.nbytes(), static_cast<char*>(copy.data_ptr()));
  return copy;
}

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

const char* storable_type(const std::string& name, const Tensor& tensor, const std::string& file) {
  if (name == kMetadataKey)
    fail("cannot write '{}': the name '{}' is reserved. Rename the tensor.", file, name);
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_meta()) {
    fail("cannot write '{}': '{}' is not a dense tensor with data.", file, name);
  }
  const auto* type = std::ranges::find(kStoredTypes, tensor.scalar_type(), &StoredType::dtype);
  if (type == kStoredTypes.end()) {
    fail("cannot write '{}': '{}' is {}, which safetensors lacks. Convert it first.", file, name,
         c10::toString(tensor.scalar_type()));
  }
  return type->name;
}

std::string header_for(const NamedTensors& tensors, const Safetensors& contents, const std::string& file) {
  auto header = nlohmann::json::object();
  if (!contents.metadata.empty()) header[kMetadataKey] = contents.metadata;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    auto& entry = header[name];
    entry["dtype"] = storable_type(name, tensor, file);
    entry["shape"] = tensor.sizes().vec();
    entry["data_offsets"] = {offset, offset + tensor.nbytes()};
    offset += tensor.nbytes();
  }
  try {
    auto text = header.dump();
    text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
    if (text.size() > kMaxHeaderBytes) {
      fail("cannot write '{}': its header has {} bytes, and the limit is {}.", file, text.size(),
           kMaxHeaderBytes);
    }
    return text;
  } catch (const nlohmann::json::type_error&) {
    fail("cannot write '{}': its names and metadata must be UTF-8.", file);
  }
}

}  // namespace

Safetensors read_safetensors(const std::filesystem::path& path) {
  const auto file = path.string();
  const auto size = regular_file_size(path);
  if (size == 0) fail("'{}' is empty. Download it again.", file);
  if (size < kLengthBytes) fail("'{}' is truncated: it has only {} bytes. Download it again.", file, size);
  const auto mapping = map_privately(path, size);
  const auto text = stored_header({mapping.get(), size}, file);
  const auto header = parse_json_object(text, fmt::format("the header of '{}'", file));

  Safetensors contents;
  std::vector<StoredTensor> stored;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) {
      contents.metadata = stored_metadata(entry, file);
    } else {
      stored.push_back(stored_tensor(name, entry, file));
    }
  }
  const auto start = kLengthBytes + text.size();
  check_stored_layout(stored, static_cast<int64_t>(size - start), file);
  for (const auto& tensor : stored) {
    contents.tensors[tensor.name] = mapped_tensor(tensor, mapping.get() + start, mapping);
  }
  return contents;
}

void write_safetensors(AtomicFile& file, const Safetensors& contents) {
  // The widest types go first, which aligns every tensor without padding.
  NamedTensors tensors(contents.tensors.begin(), contents.tensors.end());
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& named) {
    return named.second.defined() ? named.second.itemsize() : 0;
  });
  const auto header = header_for(tensors, contents, file.path().string());
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{header.size()});
  file.stream().write(length.data(), length.size()) << header;
  for (const auto& [name, tensor] : tensors) {
    InterruptionScope::poll();
    const auto dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    file.stream().write(static_cast<const char*>(dense.const_data_ptr()),
                        static_cast<std::streamsize>(dense.nbytes()));
  }
}

void write_safetensors(const std::filesystem::path& path, const Safetensors& contents) {
  AtomicFile file(path);
  write_safetensors(file, contents);
  file.commit();
}

}  // namespace wrapq
