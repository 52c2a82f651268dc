"""The recipes. ``dev.py models`` runs them, and page.py makes the manual's page from them."""

from recipes.recipe import Clone, Recipe

_WITHOUT_A_GPU = "fast,extensions,cuda_as=cpu"
_INSTALL_THE_PROJECT = "DEFORM_COMPAT=extensions pip install --no-build-isolation --no-deps -e ."
_INSTALL_ONLY = "pip install --no-build-isolation --no-deps"
_TRUSTING = "[`TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1`](troubleshooting.md#weights-only-load-failed)"

# detectron2 is not on PyPI. Its clone needs no install, since we supply its extension.
_DETECTRON2 = Clone("facebookresearch/detectron2")
_FIND_DETECTRON2 = "export PYTHONPATH=../detectron2:$PYTHONPATH"
_FOR_DETECTRON2 = "fvcore omegaconf cloudpickle pycocotools"
_FOR_ITS_PROJECTS = f"{_FOR_DETECTRON2} timm scipy opencv-python-headless"

_FOR_MMDET_2 = (
    "opencv-python-headless addict yapf six scipy scikit-learn tqdm ipython matplotlib pycocotools "
    "terminaltables pyquaternion cachetools shapely"
)
_FOR_MMDET3D = f"{_FOR_MMDET_2} numba pandas plyfile trimesh scikit-image prettytable fire"
_INSTALL_MMDET3D = (
    f"{_INSTALL_ONLY} mmcv==1.6.0 mmdet==2.26.0 mmsegmentation==0.29.1 mmdet3d==1.0.0rc6 "
    "nuscenes-devkit==1.2.0 lyft-dataset-sdk==0.0.8"
)

RECIPES = (
    Recipe(
        name="BasicSR",
        clones=(Clone("XPixelGroup/BasicSR"),),
        packages="opencv-python-headless scipy requests tqdm pyyaml tensorboard cython wheel",
        preparation=(_INSTALL_THE_PROJECT,),
        advice="The install is needed because it writes the project's `version.py`. Without a GPU, "
        "BasicVSR++ also needs `cuda_as=cpu`. Otherwise that model warns and leaves out its four "
        "alignment layers.",
        checked="EDVR-M. The project's own `train.py` also trains and validates it, with "
        "`prefetch_mode: cuda`",
    ),
    Recipe(
        name="BEVFormer",
        clones=(Clone("fundamentalvision/BEVFormer"), _DETECTRON2),
        packages=f'{_FOR_MMDET3D} seaborn fvcore omegaconf cloudpickle "setuptools<81" wheel',
        preparation=(_INSTALL_MMDET3D, _FIND_DETECTRON2),
        settings=_WITHOUT_A_GPU,
        advice="`cuda_as=cpu` is there because the model's grid mask calls `.cuda()`.",
        checked="the tiny model with its losses, and the base model with a smaller bird's-eye map",
    ),
    Recipe(
        name="BiRefNet",
        clones=(Clone("ZhengPeng7/BiRefNet"),),
        packages="timm kornia einops opencv-python-headless",
        advice="Export it to ONNX with `dynamo=False`. The default exporter fails on this model, "
        "with or without deform_compat.",
        checked="the whole model",
    ),
    Recipe(
        name="CenterNet",
        clones=(Clone("xingyizhou/CenterNet"),),
        subfolder="src/lib",
        packages="opencv-python-headless matplotlib progress",
        advice="Expect a warning that the project's `DCNv2` folder was replaced. Its `demo.py` "
        "always opens a window. To see that, install `opencv-python` in place of the headless "
        "package.",
        checked="DLA-34. The project's own `demo.py` also draws boxes from a checkpoint that is "
        "tagged `cuda:0`, into a file in place of the window",
    ),
    Recipe(
        name="CenterTrack",
        clones=(Clone("xingyizhou/CenterTrack"),),
        subfolder="src/lib",
        checked="DLA-34 on two frames",
    ),
    Recipe(
        name="D-FINE",
        clones=(Clone("Peterande/D-FINE"),),
        packages="faster-coco-eval pyyaml tensorboard scipy calflops transformers==5.27.1 loguru",
        checked="the whole model",
    ),
    Recipe(
        name="D3Dnet",
        clones=(Clone("XinyiYing/D3Dnet"),),
        subfolder="code",
        packages="matplotlib",
        checked="the whole model",
    ),
    Recipe(name="DB", clones=(Clone("MhLiao/DB"),), checked="the backbone"),
    Recipe(
        name="DCNv2",
        clones=(Clone("CharlesShang/DCNv2"),),
        advice="The project's own `dcn_v2.py` runs, and only the compiled part is supplied.",
        checked="the layer, and the project's `testcpu.py` except for `check_gradient_dconv`",
    ),
    Recipe(
        name="DeepSolo",
        clones=(Clone("ViTAE-Transformer/DeepSolo"), _DETECTRON2),
        subfolder="DeepSolo",
        packages=_FOR_ITS_PROJECTS,
        preparation=("export PYTHONPATH=../../detectron2:$PYTHONPATH",),
        checked="the whole model",
    ),
    Recipe(
        name="Deformable-DETR",
        clones=(Clone("fundamentalvision/Deformable-DETR"),),
        packages="pycocotools scipy tqdm",
        advice="[The tutorial](../tutorial.md) goes through this project step by step. To load a "
        f"checkpoint, as in `--eval --resume`, its script needs {_TRUSTING}.",
        checked="the whole model and its exports. The project's own `main.py` also trains and "
        "evaluates, alone and with two ranks under `torchrun`",
    ),
    Recipe(
        name="detectron2",
        clones=(_DETECTRON2,),
        packages=_FOR_DETECTRON2,
        checked="`DeformConv` and `ModulatedDeformConv`",
    ),
    Recipe(
        name="DINOv3",
        clones=(Clone("facebookresearch/dinov3"),),
        packages="-r requirements.txt",
        checked="the attention layer",
    ),
    Recipe(name="EasyOCR", packages="easyocr==1.7.2", checked="the backbone of its DBNet"),
    Recipe(
        name="EDVR",
        clones=(Clone("xinntao/EDVR"),),
        packages="opencv-python-headless scipy scikit-image requests tqdm pyyaml",
        advice="Export it to ONNX with `dynamo=False`, since its layer branches on its offsets.",
        checked="EDVR-M",
    ),
    Recipe(
        name="FairMOT",
        clones=(Clone("ifzhang/FairMOT"),),
        subfolder="src/lib",
        packages="yacs pandas pyyaml",
        checked="DLA-34",
    ),
    Recipe(
        name="FCOS",
        clones=(Clone("tianzhi0549/FCOS"),),
        packages="yacs pycocotools tqdm wheel",
        preparation=(
            _INSTALL_THE_PROJECT,
            "sed -i.bak 's/torch._six.PY3/True/; s/_download_url/download_url/' "
            "fcos_core/utils/*.py",
            "sed -i.bak s/inds.view/inds.reshape/ fcos_core/modeling/rpn/fcos/inference.py",
        ),
        advice="The two edits are needed because torch has removed two names and changed the "
        "strides of a result.",
        checked="the whole model, with its losses and NMS. The project's own focal loss for a CPU "
        "fails, so the test takes the one for CUDA",
    ),
    Recipe(
        name="FlashInternImage",
        clones=(Clone("OpenGVLab/DCNv4"),),
        subfolder="classification",
        packages='timm "setuptools<81"',
        checked="FlashInternImage-T",
    ),
    Recipe(
        name="GaussianFormer",
        clones=(Clone("huang-yh/GaussianFormer"),),
        packages="mmcv-lite==2.0.1 mmdet==3.0.0 mmsegmentation==1.0.0 spconv einops jaxtyping "
        "scikit-learn tqdm pyquaternion cachetools numba pandas plyfile trimesh scikit-image fire",
        preparation=(
            "pip install --no-deps mmdet3d==1.1.1 nuscenes-devkit==1.2.0 lyft-dataset-sdk==0.0.8",
        ),
        advice="The model's head has another CUDA extension, which you must still build.",
        checked="the aggregation layer",
    ),
    Recipe(
        name="GLIP",
        clones=(Clone("microsoft/GLIP"),),
        packages="yacs einops timm scipy transformers==5.27.1",
        checked="its DyHead",
    ),
    Recipe(
        name="GroundingDINO",
        clones=(Clone("IDEA-Research/GroundingDINO"),),
        packages="transformers==4.57.6 timm addict yapf pycocotools matplotlib "
        "opencv-python-headless",
        checked="the whole model",
    ),
    Recipe(
        name="InternImage",
        clones=(Clone("OpenGVLab/InternImage"),),
        subfolder="classification",
        packages='timm "setuptools<81"',
        advice='Keep `core_op="DCNv3"` in the configuration.',
        checked="InternImage-T",
    ),
    Recipe(
        name="Mask2Former",
        clones=(Clone("facebookresearch/Mask2Former"), _DETECTRON2),
        packages=f"{_FOR_ITS_PROJECTS} shapely tensorboard",
        preparation=(_FIND_DETECTRON2,),
        advice="With `cuda_as=cpu` it trains in float32, though its configuration asks for AMP.",
        checked="the backbone, the head and their exports. The project's own `train_net.py` also "
        "trains and evaluates",
    ),
    Recipe(
        name="mmcv",
        packages="mmcv-lite==2.2.0",
        checked="mmcv's own tests of its deformable operators and its sigmoid focal loss, from a "
        "clone of mmcv. Where one expects a batch to be refused for its `im2col_step`, "
        "ours expects the right values",
    ),
    Recipe(
        name="MMDetection",
        packages="mmcv-lite==2.1.0 mmdet==3.3.0",
        advice=f"Its `test.py` needs {_TRUSTING} to load what `train.py` wrote. On a CPU, leave "
        "out `--amp`, which mmengine refuses there.",
        checked="Faster R-CNN, VFNet, DyHead and Deformable DETR. The project's own `train.py` and "
        "`test.py` also run Faster R-CNN with deformable convolutions",
    ),
    Recipe(
        name="OneFormer",
        clones=(Clone("SHI-Labs/OneFormer"), _DETECTRON2),
        packages=f"{_FOR_ITS_PROJECTS} einops ftfy regex diffdist wandb wheel",
        preparation=("pip install --no-build-isolation natten==0.21.7", _FIND_DETECTRON2),
        checked="the pixel decoder",
    ),
    Recipe(name="rfdetr", packages="rfdetr==1.13.0", checked="the attention layer"),
    Recipe(
        name="RT-DETRv2",
        clones=(Clone("lyuwenyu/RT-DETR"),),
        subfolder="rtdetrv2_pytorch",
        packages="faster-coco-eval pycocotools pyyaml tensorboard scipy",
        checked="the whole model",
    ),
    Recipe(
        name="SMOKE",
        clones=(Clone("lzccccc/SMOKE"),),
        packages="yacs scikit-image tqdm wheel",
        preparation=(_INSTALL_THE_PROJECT,),
        settings=_WITHOUT_A_GPU,
        advice="`cuda_as=cpu` is there because the model's decoder asserts that it gets a "
        "`torch.cuda.FloatTensor`.",
        checked="the whole model, with its losses",
    ),
    Recipe(
        name="SOLO",
        clones=(Clone("WXinlong/SOLO"),),
        packages="opencv-python-headless addict pyyaml requests six scipy terminaltables "
        'pycocotools matplotlib cython "setuptools<81" wheel',
        preparation=(f"{_INSTALL_ONLY} mmcv==0.2.16", _INSTALL_THE_PROJECT),
        advice="This project is a fork of mmdet 1.0. SOLOv2's mask head adds to a tensor in place, "
        "which autograd now refuses. Our test gives the head a copy of that tensor.",
        checked="SOLOv2 and Mask R-CNN, with their losses, RoIAlign and NMS",
    ),
    Recipe(
        name="Sparse4D",
        clones=(Clone("HorizonRobotics/Sparse4D"),),
        packages=f'{_FOR_MMDET_2} "setuptools<81" wheel',
        preparation=(f"{_INSTALL_ONLY} mmcv==1.7.1 mmdet==2.28.2 nuscenes-devkit==1.2.0",),
        checked="the aggregation layer",
    ),
    Recipe(
        name="Sparse4Dv2",
        clones=(Clone("HorizonRobotics/Sparse4D", tag="v2.0", renamed_to="Sparse4Dv2"),),
        packages=f'{_FOR_MMDET3D} "setuptools<81" wheel',
        preparation=(_INSTALL_MMDET3D,),
        checked="the aggregation layer",
    ),
    Recipe(
        name="transformers",
        packages="transformers==5.27.1 scipy",
        advice="Expect no gain for RT-DETR, in which attention takes 2% of the time.",
        checked="six models, and confirms that the attention functions of 15 reach deform_compat",
    ),
    Recipe(
        name="ultralytics",
        packages="ultralytics==8.4.190",
        advice="This is for RT-DETR, and for YOLO forks with deformable layers. It also cures the "
        "segmentation fault that comes while ultralytics counts FLOPs.",
        checked="RT-DETR's decoder, and YOLOv8n with `DeformConv2d`",
    ),
    Recipe(
        name="vedadet",
        clones=(Clone("Media-Smart/vedadet"),),
        packages="opencv-python-headless addict yapf pyyaml terminaltables pycocotools matplotlib "
        "cython wheel",
        preparation=(_INSTALL_THE_PROJECT,),
        settings=_WITHOUT_A_GPU,
        advice="`cuda_as=cpu` is there because the model's criterion calls `.cuda()`.",
        checked="TinaFace, with its loss and NMS",
    ),
)
