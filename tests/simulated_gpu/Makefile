# Builds the simulated GPU's three libraries into BUILD, against the torch in the folder TORCH. `run` calls this.

CXXFLAGS := -std=c++20 -fPIC -pthread -Wall -Wextra -I.
LINK = $(CXX) -shared -pthread -Wl,-rpath,'$$ORIGIN' -Wl,-soname,$(@F) -o $@ $^
objects = $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard $(1)/*.cpp))

all: $(BUILD)/libsim_aten.so $(BUILD)/libnccl.so.2

$(BUILD)/libsim_driver.so: $(call objects,driver)
	$(LINK)

$(BUILD)/libnccl.so.2: $(call objects,nccl) $(BUILD)/libsim_driver.so
	$(LINK)

$(BUILD)/libsim_aten.so: $(call objects,aten) $(BUILD)/libsim_driver.so
	$(LINK) -L$(TORCH)/lib -lc10 -ltorch_cpu

$(BUILD)/%.o: %.cpp $(wildcard */*.h)
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -O1 -isystem $(TORCH)/include -c $< -o $@
